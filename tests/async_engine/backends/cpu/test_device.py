"""What the native device takes from the machine, and how it is driven."""

import contextlib

import psutil
import pytest

from headrace.backends import choose
from headrace.backends.cpu import device as cpu
from headrace.backends.cpu.library import supports
from headrace.errors import LoadError
from headrace.options import EngineOptions
from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.scheduling.step import FED_BACK, Span, Step
from tests.support.devices import RandomTensors, all_logits, described, open_backend

CONFIG = described()


def opened(**options):
    options = EngineOptions(**{"device": "cpu", "kv_cache_bytes": 1 << 20} | options)
    return contextlib.closing(choose.open_device(CONFIG, RandomTensors, CONFIG.vocab_size, options))


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_default_is_the_fastest_set_on_every_usable_core(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 3)
    fastest = next(filter(supports, ["avx512-bf16", "avx512-vnni", "avx512", "avx2", "portable"]))
    with opened() as device:
        assert device.description == f"cpu ({fastest}, 3 threads)"


def test_closing_ends_the_threads_that_were_asked_for():
    before = thread_ids()
    with opened(threads=4):
        started = thread_ids() - before
    assert len(started) == 4
    # A joined thread can stay listed for a moment. One that never ends times the test out.
    while started & thread_ids():
        pass


def test_without_the_library_the_reference_runs_and_says_why(monkeypatch):
    monkeypatch.setattr(choose, "is_built", lambda: False)
    with opened() as device:
        assert device.description.startswith("reference")
        assert "C++ compiler" in device.description


def test_other_dtypes_are_refused():
    with pytest.raises(LoadError, match="dtype is float32"):
        opened(dtype="float32")


@pytest.mark.parametrize("kind", ["reference", "portable"])
def test_pool_takes_no_memory_until_it_is_used(kind):
    pool = 512 << 20
    before = psutil.Process().memory_info().rss
    with open_backend(kind, CONFIG, RandomTensors(), kv_cache_bytes=pool) as run:
        all_logits(run, [(1, 2, 3)])
        assert psutil.Process().memory_info().rss - before < pool / 8


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["cpu", "reference"])
async def test_drawn_token_feeds_the_next_step_without_the_host(name):
    setups = tuple(
        SlotSetup(slot, Settings(temperature=0, bias=((token, 100),)))
        for slot, token in enumerate((41, 42))
    )
    rows = (Row(0, 2, alternatives=5), Row(1, 2, alternatives=5))
    first = Step.of((Span(0, 0, (7, 8), (0,)), Span(1, 0, (7, 8), (1,))), (1, 3), rows, setups)

    async def second_scores(for_slot_0, for_slot_1):
        spans = (Span(1, 2, (for_slot_1,), (1,)), Span(0, 2, (for_slot_0,), (0,)))
        with opened(device=name) as device:
            for step in (first, Step.of(spans, (0, 1), rows[::-1])):
                device.enqueue_forward(step)
                device.enqueue_sample(step)
            assert (await device.receive()).samples.token_ids == [41, 42]
            return (await device.receive()).samples.scores

    fed_back = await second_scores(FED_BACK, FED_BACK)
    assert fed_back == await second_scores(41, 42)
    assert fed_back != await second_scores(42, 41)

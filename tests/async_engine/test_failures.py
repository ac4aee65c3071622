"""A stuck device, a broken grammar, a load that cannot work, and misuse by the host."""

import asyncio
import errno
import gc
import subprocess
import threading
import time
import weakref

import anyio
import pytest

from headrace import AsyncEngine, EngineError, GenerationError, LoadError, SamplingParams
from headrace.backends import choose, host, reference
from headrace.backends.cpu import buffers, packing
from headrace.backends.cuda import gpu
from headrace.model.checkpoint import Checkpoint
from headrace.model.config import read_config
from headrace.sampler import mask_thread
from headrace.sampler.grammar import Grammar
from tests.support.fake_device import FakeDevice, until, until_idle
from tests.support.models import random_model

pytestmark = pytest.mark.anyio

SHORT = SamplingParams(max_tokens=3, ignore_eos=True)


async def test_a_stuck_step_fails_every_stream_and_closing_does_not_wait(tiny_llama, monkeypatch):
    unstuck, others = threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(reference.ReferenceRunner, "forward", lambda *_: unstuck.wait(60))
    options = {"device": "reference", "max_running": 1, "step_timeout": 0.05}
    try:
        async with AsyncEngine(tiny_llama, **options) as engine:
            requests = (engine.generate([5], SHORT) for _ in range(3))
            errors = await asyncio.gather(*requests, return_exceptions=True)
            cause = await engine.wait_failed()
            assert (type(cause), engine.ready) == (TimeoutError, False)
            assert "step_timeout" in str(cause)
            assert [(type(e), e.__cause__) for e in errors] == [(EngineError, cause)] * 3
        names = ("headrace-device", "headrace-waiter", "headrace-close")
        left = [each for each in set(threading.enumerate()) - others if each.name in names]
        # Still stuck, and none of them can keep the process from exiting.
        assert [thread.daemon for thread in left] == [True] * 3
    finally:
        unstuck.set()
    await until(lambda: not any(thread.is_alive() for thread in left))


async def test_idling_or_a_blocked_loop_is_no_stuck_step(tiny_llama, monkeypatch):
    device = FakeDevice().install(monkeypatch)
    async with AsyncEngine(tiny_llama, step_timeout=0.1) as engine:
        await anyio.sleep(0.3)
        device.hold()
        async with engine.stream([5], SHORT) as stream:
            while not device.calls:
                await anyio.sleep(0)
            time.sleep(0.3)
            device.release()
            assert sum([len(delta.token_ids) async for delta in stream]) == 3


@pytest.mark.parametrize("where", ["advance", "mask"])
async def test_a_grammar_that_raises_fails_its_own_request(tiny_llama, monkeypatch, where):
    advance, make_masks, cursed = Grammar.advance, mask_thread._masks, []

    def check(grammar):
        cursed.append(grammar)
        if grammar is cursed[0]:
            raise ValueError("cursed")

    if where == "advance":
        monkeypatch.setattr(Grammar, "advance", lambda g, token: check(g) or advance(g, token))
    else:

        def call(executor, constraints):
            # Only once both share a step.
            for each in constraints if cursed or len(constraints) == 2 else ():
                check(each.grammar)
            return make_masks(executor, constraints)

        monkeypatch.setattr(mask_thread, "_masks", call)

    async def read(stream):
        stream.credit(100)
        try:
            return "".join([delta.text async for delta in stream])
        except GenerationError as error:
            return str(error)

    params = SamplingParams(regex="x{9}")
    async with (
        AsyncEngine(tiny_llama, device="cpu", threads=1) as engine,
        engine.stream([5], params, window=1) as first,
        engine.stream([6], params, window=1) as second,
    ):
        outcomes = await asyncio.gather(read(first), read(second))
        assert sorted(outcomes) == ["the grammar failed: ValueError('cursed')", "x" * 9]
        await until_idle(engine)


@pytest.mark.parametrize("device", ["cpu", "reference"])
async def test_weights_that_cannot_fit_are_refused_unread(tiny_llama, monkeypatch, device):
    parameters = read_config(tiny_llama).parameters
    assert parameters == sum(w.numel() for w in random_model().parameters() if w.ndim == 2)
    monkeypatch.setattr(host, "available_memory", lambda: 2 * parameters - 1)
    monkeypatch.delattr(Checkpoint, "read")
    with pytest.raises(LoadError, match=r"^the weights need .* or a smaller model$"):
        await AsyncEngine(tiny_llama, device=device).__aenter__()


async def test_memory_that_the_system_refuses_is_explained(tiny_llama, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(buffers, "untouched_zeros", refuse)
    with pytest.raises(LoadError, match=r"^memory ran out .* lower max_running"):
        await AsyncEngine(tiny_llama, device="cpu").__aenter__()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable"),
        subprocess.CalledProcessError(1, ["gcc", "launcher.c"]),
    ],
)
async def test_triton_without_a_compiler_says_what_to_install(tiny_llama, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(gpu, "obstacle", lambda _: None)
    monkeypatch.setattr(choose, "ThreadedDevice", fail)
    pytest.importorskip("triton")
    with pytest.raises(LoadError, match="install gcc"):
        await AsyncEngine(tiny_llama, device="cuda").__aenter__()


@pytest.mark.parametrize("device", ["cpu", "reference"])
async def test_closing_gives_back_weights_and_kv_without_the_collector(
    tiny_llama, monkeypatch, device
):
    memory = []

    def watch(owner, name, parts):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            result = real(*arguments, **keywords)
            memory.extend(map(weakref.ref, parts(result)))
            return result

        monkeypatch.setattr(owner, name, call)

    watch(packing.mmap, "mmap", lambda mapped: [mapped])
    watch(
        reference, "load_weights", lambda weights: [m.weight for (m,) in weights.matrices.values()]
    )
    watch(reference, "TorchOps", lambda ops: ops._memory.kv.values())
    engine = AsyncEngine(tiny_llama, device=device, threads=1)
    gc.disable()
    try:
        for _ in range(3):
            async with engine:
                await engine.generate([5], SHORT)
                assert sum(each() is not None for each in memory) >= 2
            assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


async def test_another_loop_is_refused_and_another_task_may_close(tiny_llama, monkeypatch):
    device = FakeDevice().install(monkeypatch)
    engine = await asyncio.create_task(AsyncEngine(tiny_llama).__aenter__())
    with pytest.raises(EngineError, match="run_coroutine_threadsafe"):
        await asyncio.to_thread(asyncio.run, engine.generate([5], SHORT))
    assert len((await engine.generate([5], SHORT)).token_ids) == 3
    await asyncio.create_task(engine.__aexit__(None, None, None))
    assert device.closed


def test_an_engine_left_open_by_one_asyncio_run_is_closed_in_the_next(tiny_llama, monkeypatch):
    device = FakeDevice().install(monkeypatch)
    engine = AsyncEngine(tiny_llama)

    async def use_and_forget():
        await (await engine.__aenter__()).generate([5], SHORT)

    asyncio.run(use_and_forget())
    assert device.closed
    with pytest.raises(EngineError, match="closed"):
        asyncio.run(engine.generate([5], SHORT))
    asyncio.run(engine.__aexit__(None, None, None))

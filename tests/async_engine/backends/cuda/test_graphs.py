"""What a step asks of the device, and of the host."""

import contextlib
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.backends.cuda import runner as cuda
from headrace.backends.cuda.batch import BlockTables
from headrace.backends.cuda.buckets import Bucket
from headrace.backends.cuda.staging import Staging
from headrace.load_tests.suite.cuda_host import run_step, stubbed_runner
from headrace.options import EngineOptions
from headrace.sampler.grammar import Constraint
from headrace.sampler.rows import Masks, Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.scheduling.step import FED_BACK, Span, Step
from tests.support.devices import RandomTensors, described
from tests.support.gpu import ON_CARD, REAL_GPU, HostGpu, open_gpu, poisoned_memory
from tests.support.recording import CaptureError
from tests.support.work import work_of

pytestmark = pytest.mark.kernels

MODEL = described(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)


def open_runner(gpu, **options):
    options = EngineOptions(dtype="float32", max_running=2, step_tokens=4, **options)
    with poisoned_memory():
        return cuda.CudaRunner(gpu, MODEL, RandomTensors(), MODEL.vocab_size, options)


@pytest.fixture(scope="module")
def runner():
    return open_runner(open_gpu())


def drawing(start, tokens, favourites=(), constraints=(), **row):
    """With `favourites`, the slot is set up to draw them in turn, each of them once."""
    bias = tuple((token, 90.0 - 20 * rank) for rank, token in enumerate(favourites))
    setups = [SlotSetup(1, Settings(temperature=0, bias=bias, presence_penalty=200.0))]
    rows = [Row(1, start + len(tokens), **row)]
    spans, last = [Span(1, start, tokens, (2,))], [len(tokens) - 1]
    return Step.of(spans, last, rows, setups if favourites else (), constraints)


def queue(runner, step, masks=None):
    runner.forward(step)
    return runner.sample(step, masks)


def test_tokens_are_drawn_once_whether_in_the_graph_or_after_it(runner):
    bits = np.full((1, -(-MODEL.vocab_size // 32)), -1, np.int32)
    bits[0, 0] = ~(1 << 9)
    # None lands until all are queued, so each must keep its own results.
    landings = [
        queue(runner, drawing(0, (5, 6), favourites=(7, 8, 9, 10, 11))),
        queue(runner, drawing(2, (FED_BACK,), alternatives=0)),
        queue(runner, drawing(3, (FED_BACK,), (), [Constraint(0, None, ())]), Masks([0], bits)),
        queue(runner, drawing(4, (FED_BACK,))),
        queue(runner, drawing(5, (FED_BACK,))),
    ]

    samples = [land().samples for land in landings]

    assert [each.token_ids for each in samples] == [[7], [8], [10], [9], [11]]
    assert [len(each.scores) for each in samples] == [0, 1, 0, 0, 0]


def test_masks_for_a_step_without_constraints_are_refused(runner):
    with pytest.raises(ValueError, match="no constraints"):
        queue(runner, drawing(0, (5,)), Masks([0], np.zeros((1, 1), np.int32)))


class LateGpu(HostGpu):
    """Its copies and graphs run only once the host waits for a later mark."""

    def __init__(self):
        self._queue, self._done = [], 0

    def copy(self, source, target):
        self._queue.append(partial(target.copy_, source))

    def capture(self, launch):
        return partial(self._queue.append, super().capture(launch))

    def mark(self):
        mark = super().mark()
        mark.synchronize = partial(self._run_up_to, len(self._queue))
        return mark

    def _run_up_to(self, end):
        while self._done < end:
            self._queue[self._done]()
            self._done += 1


@pytest.mark.skipif(ON_CARD, reason="its graphs run in the interpreter")
def test_step_keeps_its_pinned_inputs_until_the_device_has_read_them():
    runner = open_runner(LateGpu())

    def launch(token):
        # A row with a target gives that token back.
        return queue(runner, drawing(0, (5,), target=token))

    first, second = launch(7), launch(8)
    landed = [first()]
    third = launch(9)
    landed += second(), third()

    assert [each.samples.token_ids for each in landed] == [[7], [8], [9]]


class NotingGpu(HostGpu):
    """Its graphs and copies do nothing."""

    def __init__(self):
        self.calls, self.free = [], 2 << 30

    def copy(self, source, target):
        self.calls.append("copy")

    def capture(self, launch):
        self.calls.append("capture")
        self.rehearse(launch)
        return lambda: self.calls.append("replay")

    def free_bytes(self):
        self.calls.append("measure")
        return self.free


class NotingTorch(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._calls.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("step", "calls"),
    [
        (drawing(3, (FED_BACK,)), "copy replay copy"),
        (Step.of([Span(0, 3, (5, 6), (2,))], (0, 1), [Row(0, 4), Row(0, 5)]), "copy replay copy"),
        (drawing(3, (5, 6, 7)), "copy replay replay copy"),
        (Step.of([Span(0, 0, (5, 6, 7), (2,))], (), ()), "copy replay"),
    ],
    ids=["decode", "draft", "chunk", "no logits"],
)
def test_common_step_is_copies_and_replays_and_no_other_call_into_torch(step, calls):
    runner = open_runner(gpu := NotingGpu())
    gpu.calls.clear()
    with NotingTorch(gpu.calls):
        for _ in range(3):
            run_step(runner, step)
    assert gpu.calls == 3 * calls.split()


def test_pool_is_sized_after_a_trial_graph_and_leaves_room_for_the_others(monkeypatch):
    gpu, offered = NotingGpu(), []

    def pool_blocks(asked_bytes, block_bytes, useful, free):
        offered.append(free)
        return 3

    monkeypatch.setattr(cuda, "pool_blocks", pool_blocks)
    open_runner(gpu)

    # Two sizes that decode and one with chunks, and then two heads.
    assert gpu.calls[-7:] == ["capture", "measure", *["capture"] * 5]
    assert offered == [gpu.free - 3 * (256 << 10)]


def test_graph_that_nobody_replays_lives_as_long_as_the_gpu(monkeypatch):
    alive = weakref.WeakSet()

    class NotedGraph:
        def __init__(self):
            alive.add(self)

        def replay(self):
            pass

    stubs = {"CUDAGraph": NotedGraph, "graph": lambda *args, **options: contextlib.nullcontext()}
    monkeypatch.setattr(torch, "cuda", mock.Mock(**stubs))
    gpu = REAL_GPU(0)

    gpu.capture(lambda: None)

    assert len(alive) == 1
    del gpu
    assert not alive


@pytest.mark.skipif(ON_CARD, reason="only the stand-in notices")
def test_kv_cache_that_is_replaced_after_the_capture_is_noticed(monkeypatch):
    allocate, memories = cuda.allocate, []

    def keeping(*args):
        memories.append(allocate(*args))
        return memories[-1]

    monkeypatch.setattr(cuda, "allocate", keeping)
    runner = open_runner(HostGpu(0))
    kv = memories[0].kv
    kv.update({cache: torch.empty_like(kv[cache]) for cache in kv})
    memories.clear()

    with pytest.raises(CaptureError, match="freed"):
        runner.forward(drawing(0, (5,)))


def test_tables_follow_changes_that_fit_the_buffer_and_those_that_do_not():
    gpu, bucket = open_gpu(), Bucket(2, 2, only_decodes=True)
    tables = BlockTables(2, 64, gpu.device, gpu.upload)
    staging = Staging(gpu, bucket, (), tables)
    replay = gpu.capture(lambda: tables.write(staging.on_device.changes))
    parcel = staging.new_parcel()

    def tables_after(*blocks):
        step = Step.of([Span(slot, 0, (0,), own) for slot, own in enumerate(blocks)], (), ())
        staging.fill(parcel, step, bucket, step.rows)
        staging.send(parcel, bucket)
        replay()
        return tables.blocks.tolist()

    assert tables_after((5,), (6, 7)) == [[5, 0, 0, 0], [6, 7, 0, 0]]
    assert tables_after((1, 2, 3, 4), (6, 7)) == [[1, 2, 3, 4], [6, 7, 0, 0]]
    assert tables_after((1, 2, 3, 4), (6, 7, 8)) == [[1, 2, 3, 4], [6, 7, 8, 0]]


@pytest.mark.parametrize("chunk", [(), (5, 6, 7)], ids=["decode", "beside a chunk"])
def test_work_of_a_step_does_not_grow_with_the_streams(tmp_path, chunk):
    def step(tables):
        spans = [Span(slot, 15, (FED_BACK,), blocks) for slot, blocks in enumerate(tables)]
        rows = [Row(span.slot, 16) for span in spans]
        return Step.of(spans + [Span(63, 0, chunk, ())] * bool(chunk), range(len(rows)), rows)

    def work(runner, streams):
        tables = [(slot,) for slot in range(streams)]
        run_step(runner, step(tables))
        tables[0] += (64,)
        return work_of(run_step, runner, step(tables))

    with stubbed_runner(64, tmp_path) as runner:
        assert work(runner, 60) == work(runner, 3)

"""What the CUDA runner's own Python costs in a steady step. Nothing is launched, so no GPU."""

import importlib.util
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.backends.cuda.gpu import Gpu
from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.load_tests.exchange import BenchError
from headrace.load_tests.suite.bench import Bench, TableRow, ratio_row
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.options import EngineOptions
from headrace.sampler.rows import Row
from headrace.scheduling.step import FED_BACK, Span, Step

if TYPE_CHECKING:
    from headrace.backends.cuda.runner import CudaRunner

STREAMS, CONTEXT_TOKENS, STEPS, TARGET_MICROSECONDS = 256, 1000, 400, 300
# A graph's replay costs the host the same whatever the model.
_MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 64,
    "max_position_embeddings": CONTEXT_TOKENS + STEPS + 2 * BLOCK_SIZE,
}
_REACHED_MARK = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: 0.0)


async def cuda_host(bench: Bench) -> AsyncIterator[TableRow]:
    if not importlib.util.find_spec("triton"):
        raise BenchError("the CUDA runner needs triton, which is not installed")
    streams = bench.size(STREAMS)
    first, *steps = _steady_steps(streams, 1 + bench.size(STEPS))
    pairs = []
    with stubbed_runner(streams, bench.scratch) as runner:
        for _ in range(bench.repeats):
            run_step(runner, first)  # It sends whole block tables.
            started = time.thread_time()
            for step in steps:
                run_step(runner, step)
            pairs.append((1e6 * (time.thread_time() - started) / len(steps), TARGET_MICROSECONDS))
    figure = f"CUDA runner's Python per step, {streams} streams, launches stubbed"
    yield ratio_row(figure, "µs", "target", pairs)


def run_step(runner: "CudaRunner", step: Step) -> None:
    runner.forward(step)
    runner.sample(step, None)()


@contextmanager
def stubbed_runner(streams: int, folder: Path) -> Iterator["CudaRunner"]:
    # Imported late, since triton exists only on Linux.
    from headrace.backends.cuda.runner import CudaRunner

    (folder / "config.json").write_text(json.dumps(_MODEL))
    model = read_config(folder)
    options = EngineOptions(max_running=streams, step_tokens=streams, dtype="float32")
    with mock.patch("triton.runtime.jit.KernelInterface.__getitem__", _stub_launcher):
        yield CudaRunner(_StubbedGpu(), model, RandomWeights(), model.vocab_size, options)


def _steady_steps(streams: int, count: int) -> Iterator[Step]:
    """The streams are staggered, so that in each step one in sixteen gets a new block."""
    tables: list[tuple[int, ...]] = [()] * streams
    for index in range(count):
        spans = []
        for slot in range(streams):
            position = CONTEXT_TOKENS + index + slot % BLOCK_SIZE
            while (held := len(tables[slot])) < blocks_for(position + 1):
                tables[slot] += (held * streams + slot,)
            spans.append(Span(slot, position, (FED_BACK,), tables[slot]))
        yield Step.of(spans, range(streams), [Row(span.slot, span.start + 1) for span in spans])


def _stub_launcher(kernel: object, grid: object) -> Callable[..., None]:
    return _do_nothing


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _StubbedGpu(Gpu):
    def __init__(self) -> None:
        self.device, self.name, self.processors = torch.device("cpu"), "stub", 132

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        return torch.from_numpy(array) if into is None else into

    def download(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def pinned(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def copy(self, source: Tensor, target: Tensor) -> None:
        pass

    def mark(self) -> Any:
        return _REACHED_MARK

    def capture(self, launch: Callable[[], object]) -> Callable[[], object]:
        launch()
        return _do_nothing

    def free_bytes(self) -> int:
        return 64 << 30

    def drop_cache(self) -> None:
        pass

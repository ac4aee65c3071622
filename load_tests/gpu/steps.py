"""Made-up steps on a runner with no engine around it, for timing and profiling them."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.profiler import profile, supported_activities

from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.runner import CudaRunner
from headrace.backends.device import Landed
from headrace.cache.block_pool import blocks_for
from headrace.load_tests.gpu.serving import SAMPLING
from headrace.model.checkpoint import TensorSource
from headrace.model.description import Model
from headrace.options import EngineOptions
from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.scheduling.step import Span, Step


class StepMaker:
    """It keeps a sequence in each slot. A step can be launched again and again."""

    def __init__(
        self, gpu: Gpu, model: Model, source: TensorSource, contexts: Sequence[int]
    ) -> None:
        """`contexts` has each sequence's length so far. One more slot is left for a prompt."""
        options = EngineOptions(max_running=len(contexts) + 1, state_cache_bytes=0)
        self._runner = CudaRunner(gpu, model, source, model.vocab_size, options)
        self._random, self._vocabulary = random.Random(0), range(model.vocab_size)
        self._blocks_taken = 0
        self._in_flight: Callable[[], Landed] | None = None
        self._decoding = [self._read(slot, length) for slot, length in enumerate(contexts)]

    def steady(self, slots: Sequence[int]) -> Step:
        """Those sequences decode."""
        return self._launched_once([self._decoding[slot] for slot in slots])

    def mixed(self, slots: Sequence[int], prompt_tokens: int) -> Step:
        """Those sequences decode, and a whole prompt is read."""
        spare = len(self._decoding)
        prompt = Span(spare, 0, self._tokens(prompt_tokens), self._take_blocks(prompt_tokens))
        return self._launched_once([*(self._decoding[slot] for slot in slots), prompt], (spare,))

    def launch(self, step: Step) -> None:
        """Does not wait for it. The one before is landed first, which frees its buffers."""
        self._land()
        self._runner.forward(step)
        self._in_flight = self._runner.sample(step, None)

    def host_seconds(self, step: Step, repeats: int) -> float:
        """What the runner's own Python takes to launch it."""
        times = []
        for _ in range(repeats):
            self._land()
            started = time.perf_counter()
            self.launch(step)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def profile(self, step: Step, stem: Path) -> tuple[int, float]:
        """Writes a trace and a table. Gives the count and the seconds of the kernels and copies."""
        self._land()
        with profile(activities=supported_activities()) as profiler:
            self.launch(step)
            self._land()
        profiler.export_chrome_trace(f"{stem}-trace.json")
        table = profiler.key_averages().table(sort_by="self_device_time_total", row_limit=-1)
        Path(f"{stem}-kernels.txt").write_text(table)
        kernels = [each for each in profiler.events() if each.device_type.name == "CUDA"]
        return len(kernels), sum(each.time_range.elapsed_us() for each in kernels) / 1e6

    def _read(self, slot: int, length: int) -> Span:
        """Fills the slot's blocks, which may hold NaN until then, and gives its next span."""
        blocks, chunk = self._take_blocks(length + 1), self._runner.capacity.step_tokens
        for start in range(0, length, chunk):
            span = Span(slot, start, self._tokens(min(chunk, length - start)), blocks)
            self.launch(Step.of((span,), (), (), _setups(() if start else (slot,))))
        return Span(slot, length, self._tokens(1), blocks)

    def _launched_once(self, spans: Sequence[Span], new_slots: Sequence[int] = ()) -> Step:
        rows, logit_tokens, tokens = [], [], 0
        for slot, start, token_ids, _ in spans:
            tokens += len(token_ids)
            logit_tokens.append(tokens - 1)
            rows.append(Row(slot, start + len(token_ids)))
        self.launch(Step.of(spans, logit_tokens, rows, _setups(new_slots)))
        self._land()
        return Step.of(spans, logit_tokens, rows)

    def _land(self) -> None:
        land, self._in_flight = self._in_flight, None
        # The sampler skips a row of NaN, which would flatter the step.
        if land and (failed := land().samples.failed):
            raise RuntimeError(f"{len(failed)} of a step's rows drew no token")

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(self._vocabulary, k=count))

    def _take_blocks(self, tokens: int) -> tuple[int, ...]:
        first, self._blocks_taken = self._blocks_taken, self._blocks_taken + blocks_for(tokens)
        if self._blocks_taken > (blocks := self._runner.capacity.blocks):
            raise RuntimeError(f"the steps need more than the KV cache's {blocks:,} blocks")
        return tuple(range(first, self._blocks_taken))


def _setups(slots: Sequence[int]) -> list[SlotSetup]:
    return [SlotSetup(slot, Settings(**SAMPLING)) for slot in slots]

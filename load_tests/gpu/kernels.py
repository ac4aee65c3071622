"""Time on the GPU's own clock: the sampler, its sort-based peer, a step, an op, the bandwidth."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.runner import CudaRunner
from headrace.cache.block_pool import blocks_for
from headrace.load_tests.gpu.layers import Work
from headrace.load_tests.gpu.serving import ServingLoad
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.options import EngineOptions
from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton.sampler import TritonSampler
from headrace.scheduling.step import Span, Step


class KernelTimer:
    def __init__(self, gpu: Gpu, ballast_bytes: int, repeats: int) -> None:
        self._gpu = gpu
        self._ballast = torch.zeros(2, ballast_bytes // 8, device=gpu.device)
        self._repeats = repeats

    def bandwidth(self) -> float:
        """Bytes a second: the better of a sum and a copy over the ballast."""
        source, target = self._ballast
        seconds = min(self._seconds(self._ballast.sum), self._seconds(lambda: target.copy_(source)))
        return self._ballast.nbytes / seconds

    def samplers(self, rows: int, vocab_size: int, settings: Settings) -> tuple[float, float]:
        """Seconds for the Triton sampler, and for the sort."""
        gpu = self._gpu
        logits = 3 * torch.randn(rows, vocab_size, device=gpu.device)
        sampler = TritonSampler(rows, vocab_size, gpu.device, gpu.upload)
        for slot in range(rows):
            sampler.set_up(SlotSetup(slot, settings))
        asked = [Row(slot, position=slot) for slot in range(rows)]
        return (
            self._seconds(lambda: sampler.sample(logits, asked)),
            self._seconds(lambda: sample_by_sorting(logits, settings)),
        )

    def op(self, work: Work) -> tuple[float, float]:
        """Its seconds, and the bytes that it moves in a second."""
        seconds = self._seconds(work.launch)
        return seconds, work.bytes_moved / seconds

    def decode_step(self, load: ServingLoad, settings: Settings) -> float:
        """Seconds for a step halfway through the load, when the GPU never waits for the host."""
        config, options = read_config(load.model), EngineOptions(max_running=load.streams)
        runner = CudaRunner(self._gpu, config, RandomWeights(), config.vocab_size, options)
        cached = load.prompt_tokens + load.output_tokens // 2
        width, spans = blocks_for(cached + 1), []
        for slot in range(load.streams):
            blocks = tuple(range(slot * width, (slot + 1) * width))
            # Unwritten blocks may hold NaN, and the sampler skips a row of NaN.
            tokens = tuple(range(slot, slot + cached))
            fill = Step.of((Span(slot, 0, tokens, blocks),), (), (), (SlotSetup(slot, settings),))
            runner.forward(fill)
            runner.sample(fill, None)
            spans.append(Span(slot, cached, (slot,), blocks))
        slots = tuple(range(load.streams))
        step = Step.of(tuple(spans), slots, tuple(Row(slot, cached + 1) for slot in slots))

        def launch() -> None:
            runner.forward(step)
            runner.sample(step, None)

        return self._seconds(launch)

    def _seconds(self, launch: Callable[[], object]) -> float:
        launch()
        times = []
        for _ in range(self._repeats):
            # As a forward pass would, this hides the launches and empties the GPU's cache.
            self._ballast.zero_()
            started = self._gpu.mark()
            launch()
            finished = self._gpu.mark()
            finished.synchronize()
            times.append(started.elapsed_time(finished) / 1000)
        return float(statistics.median(times))


def sample_by_sorting(logits: Tensor, settings: Settings) -> Tensor:
    descending, order = (logits / settings.temperature).sort(descending=True)
    if settings.top_k:
        descending[:, settings.top_k :] = -math.inf
    weights = descending.softmax(1)
    weights.masked_fill_(weights.cumsum(1) - weights >= settings.top_p, 0)
    # torch.multinomial would wait for the device.
    winners = (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
    return order.gather(1, winners)

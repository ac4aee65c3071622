"""Time on the GPU's own clock: the sampler, its sort-based peer, an op, the bandwidth."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.backends.cuda.gpu import Gpu
from headrace.load_tests.gpu.layers import Work
from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton.sampler import TritonSampler


class KernelTimer:
    def __init__(self, gpu: Gpu, ballast_bytes: int, repeats: int) -> None:
        self._gpu = gpu
        self._ballast = torch.zeros(2, ballast_bytes // 8, device=gpu.device)
        self._repeats = repeats

    def bandwidth(self) -> float:
        """Bytes a second: the better of a sum and a copy over the ballast."""
        source, target = self._ballast
        seconds = min(self.seconds(self._ballast.sum), self.seconds(lambda: target.copy_(source)))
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
            self.seconds(lambda: sampler.sample(logits, asked)),
            self.seconds(lambda: sample_by_sorting(logits, settings)),
        )

    def op(self, work: Work) -> tuple[float, float]:
        """Its seconds, and the bytes that it moves in a second."""
        seconds = self.seconds(work.launch)
        return seconds, work.bytes_moved / seconds

    def seconds(self, launch: Callable[[], object]) -> float:
        """The median, when the GPU does not have to wait for the host."""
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

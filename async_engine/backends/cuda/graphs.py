"""Decode steps as graphs, one for each of a few batch sizes. A step is padded to the next."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from headrace.backends.cuda.batch import Batch, pack_tokens
from headrace.backends.cuda.gpu import Gpu
from headrace.scheduling.step import Step

# Past the last, the work of a step hides the cost of launching it.
_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32))


class DecodeGraphs:
    def __init__(self, gpu: Gpu, most_rows: int, launch: Callable[[Batch], object]) -> None:
        self._gpu = gpu
        self._sizes = sorted({min(size, most_rows) for size in _SIZES})
        largest = self._sizes[-1]
        self._tokens = gpu.upload(pack_tokens(Step.of((), (), ()), padding=largest))
        self._tiles = gpu.upload(np.array([(row, 1) for row in range(largest)], np.int32))
        # Largest first, so that the others fit in the memory that it took.
        self._replays = {
            size: gpu.capture(partial(launch, self._batch(size))) for size in reversed(self._sizes)
        }

    def fits(self, step: Step) -> bool:
        return step.token_count == len(step.spans) == len(step.logit_tokens) <= self._sizes[-1]

    def replay(self, step: Step) -> None:
        size = self._sizes[bisect_left(self._sizes, len(step.spans))]
        # The stream's order keeps this copy behind the step that still reads the buffer.
        self._gpu.upload(pack_tokens(step, size - len(step.spans)), self._tokens[:size])
        self._replays[size]()

    def _batch(self, size: int) -> Batch:
        tiles = self._tiles[:size]
        return Batch(self._tokens[:size], tiles, {}, spans=tiles, logit_rows=None)

"""The shapes for which graphs are captured. A step is padded to the smallest that holds it."""

from bisect import bisect_left
from typing import NamedTuple

from headrace.scheduling.drafter import MOST_DRAFTED
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import Step

# Sizes double until they are this far apart. Later, padding is at most an eighth of a step.
_ROW_STRIDE, _TOKEN_STRIDE, _SIZES_PER_DOUBLING = 8, 32, 8
_FEWEST_TOKENS = 4


class Bucket(NamedTuple):
    tokens: int
    rows: int
    """The most spans, and the most logit rows."""
    only_decodes: bool
    """Every token is then a tile of its own, and has a row of logits."""

    def most_prefill_tiles(self, size: int) -> int:
        """Each chunk has two tokens or more, and its last tile may hold just one."""
        chunks = min(self.rows, self.tokens // 2)
        return max(1, (self.tokens + chunks * (size - 1)) // size)


class StepBuckets:
    def __init__(self, capacity: Capacity) -> None:
        most_rows = min(capacity.slots, capacity.step_tokens)
        self.row_sizes = _sizes(1, most_rows, _ROW_STRIDE)
        self._token_sizes = _sizes(_FEWEST_TOKENS, capacity.step_tokens, _TOKEN_STRIDE)
        self.decode = [Bucket(size, size, True) for size in self.row_sizes]
        self.mixed = [Bucket(size, min(size, most_rows), False) for size in self._token_sizes]
        self.largest = self.mixed[-1]
        self._is_recurrent = capacity.snapshots is not None

    def holding(self, step: Step) -> Bucket:
        tokens, spans, rows = step.token_count, len(step.spans), len(step.logit_tokens)
        if tokens > self.largest.tokens or max(spans, rows) > self.largest.rows:
            raise ValueError(
                f"the step has {tokens} tokens, {spans} spans and {rows} logit rows, but the "
                f"limits are {self.largest.tokens} tokens and {self.largest.rows} of the others"
            )
        if tokens == rows and (tokens == spans or self._can_decode_drafts(step)):
            return self.decode[bisect_left(self.row_sizes, tokens)]
        return self.mixed[bisect_left(self._token_sizes, tokens)]

    def row_size(self, rows: int) -> int:
        return self.row_sizes[bisect_left(self.row_sizes, rows)]

    def _can_decode_drafts(self, step: Step) -> bool:
        """A layer stores all keys before it attends, so a span's tokens can attend one by one.

        That pays for a few tokens, since only decode tiles divide a long context among programs.
        """
        return not self._is_recurrent and step.spans.lengths.max() <= 1 + MOST_DRAFTED


def _sizes(size: int, most: int, stride: int) -> list[int]:
    sizes = []
    while size < most:
        sizes.append(size)
        power_of_two = 1 << size.bit_length() - 1
        size += min(size, max(stride, power_of_two // _SIZES_PER_DOUBLING))
    return [*sizes, most]

"""Sizes prefill chunks by measured time, so that running streams do not stutter.

A chunk adds a fixed cost to a step, and a cost for each token. The first is next to nothing on a
CPU and most of the time on a GPU. No smaller chunk would spare it, so only the second is bounded.
"""

import sys
from collections import deque
from typing import NamedTuple

from headrace.scheduling.step import Step

# A chunk's tokens may make a step this many times as long as one that only decodes.
_STRETCH = 3.5
# Fewer would leave a CPU's multipliers idle, and a prompt would never get through.
_FEWEST_TOKENS = 24
_SMOOTHING = 0.25
_REMEMBERED = 4
# Chunks that differ less in size say more about the machine's noise than about the two costs.
_APART = 4


class _Chunk(NamedTuple):
    tokens: float
    seconds: float


class PrefillBudget:
    def __init__(self) -> None:
        self.tokens = sys.maxsize
        """How many prompt tokens the next step can take beside its streams."""
        self._decode_seconds = 0.0
        # What these added is known only once a step has run without one.
        self._early: deque[_Chunk] = deque(maxlen=_REMEMBERED)
        self._last = self._usual = _Chunk(0, 0.0)
        self._fixed_costs: deque[float] = deque(maxlen=_REMEMBERED)
        self._is_warm = False

    def observe(self, step: Step, seconds: float) -> None:
        if extra_tokens := step.token_count - len(step.spans):
            self._early.append(_Chunk(extra_tokens, seconds))
        else:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        while self._early and self._decode_seconds:
            tokens, whole_step = self._early.popleft()
            self._learn(_Chunk(tokens, max(0.0, whole_step - self._decode_seconds)))
        self.tokens = self._affordable()

    @property
    def _fixed_seconds(self) -> float:
        """The lowest recent guess, since too high a one makes the streams stutter."""
        return min(self._fixed_costs, default=0.0)

    def _learn(self, chunk: _Chunk) -> None:
        if chunk.seconds < self._fixed_seconds / 2:
            self._fixed_costs.clear()  # No chunk can take less, so they were wrong.
        # Only neighbours are compared. Over longer times, tokens get dearer with their position and
        # the chunks shrink to match, which would look like a fixed cost.
        small, large = sorted((self._last, chunk))
        if 0 < _APART * small.tokens <= large.tokens:
            each = max(0.0, large.seconds - small.seconds) / (large.tokens - small.tokens)
            self._fixed_costs.append(max(0.0, small.seconds - each * small.tokens))
        # A device's first chunk is slow for other reasons, such as memory that is new to it.
        self._last = chunk if self._is_warm else self._last
        self._is_warm = True
        if chunk.tokens >= _FEWEST_TOKENS - 1 and chunk.seconds:
            self._usual = _Chunk(*map(_blend, self._usual, chunk))

    def _affordable(self) -> int:
        allowed = (_STRETCH - 1) * self._decode_seconds
        # A small fixed cost is left to the tokens. It may only mean that the first few are free,
        # as they ride on the reading of the weights.
        fixed = self._fixed_seconds if self._fixed_seconds > allowed / 2 else 0.0
        tokens = sys.maxsize
        if (for_tokens := self._usual.seconds - fixed) > 0:
            tokens = max(_FEWEST_TOKENS, int(allowed / for_tokens * self._usual.tokens))
        if not self._fixed_costs and self._last.seconds > allowed:
            # It takes two sizes to tell the costs apart, and a smaller one cannot stutter.
            return min(tokens, max(2, int(self._last.tokens) // _APART))
        return tokens


def _blend(average: float, sample: float) -> float:
    return average + _SMOOTHING * (sample - average) if average else sample

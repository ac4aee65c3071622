"""Sizes prefill chunks by measured time, so that running streams do not stutter."""

import sys

from headrace.scheduling.step import Step

# A step with prefill may take this many times as long as one without.
_STRETCH = 3.5
# Fewer would leave a CPU's multipliers idle, and a prompt would never get through.
_FEWEST_TOKENS = 24
_SMOOTHING = 0.25


class PrefillBudget:
    def __init__(self) -> None:
        self._decode_seconds = 0.0
        self._token_seconds = 0.0

    @property
    def tokens(self) -> int:
        """How many prompt tokens the next step can take beside its streams."""
        if not (self._decode_seconds and self._token_seconds):
            return sys.maxsize
        affordable = (_STRETCH - 1) * self._decode_seconds / self._token_seconds
        return max(_FEWEST_TOKENS, int(affordable))

    def observe(self, step: Step, seconds: float) -> None:
        extra_tokens = step.token_count - len(step.spans)
        if not extra_tokens:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        elif extra_tokens >= _FEWEST_TOKENS - 1 and seconds > self._decode_seconds:
            each = (seconds - self._decode_seconds) / extra_tokens
            self._token_seconds = _blend(self._token_seconds, each)


def _blend(average: float, sample: float) -> float:
    return average + _SMOOTHING * (sample - average) if average else sample

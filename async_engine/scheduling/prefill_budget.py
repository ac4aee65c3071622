"""Sizes prefill chunks by measured time, so that running streams do not stutter.

A chunk adds a fixed cost to a step, and a cost for each token. The first is next to nothing on a
CPU and can be most of it on a GPU. No smaller chunk would spare it, so only the second is bounded.

The fixed cost is measured, by a chunk as small as can be. A line through the usual chunks would not
find it: as tokens get dearer the chunks shrink to match, so all of them take about the same time.
"""

import statistics
import sys
from collections import deque

from headrace.scheduling.step import Step

# A chunk's tokens may make a step this many times as long as one that only decodes.
_STRETCH = 3.5
# Fewer would leave a CPU's multipliers idle, and a prompt would never get through.
_FEWEST_TOKENS = 24
# A single token would be run as if it were decoded.
_PROBE_TOKENS = 2
_FULL_CHUNKS_PER_PROBE = 16
_SMOOTHING = 0.25


class PrefillBudget:
    def __init__(self) -> None:
        self._decode_seconds = 0.0
        # Chunks wait here until a step that only decodes shows how much time they added.
        self._unweighed: deque[tuple[int, float]] = deque(maxlen=4)
        self._chunk_tokens = self._chunk_seconds = 0.0
        self._last_chunk = (0.0, 0.0)
        # Their median is used, so one slow step changes nothing.
        self._probe_seconds = deque([0.0] * 3, maxlen=3)
        self._fixed_seconds = 0.0
        self._full_chunks_until_probe = 1
        self._probes_due = 0

    @property
    def tokens(self) -> int:
        """How many prompt tokens the next step can take beside its streams."""
        if self._probes_due:
            return _PROBE_TOKENS
        if (for_tokens := self._chunk_seconds - self._fixed_seconds) <= 0:
            return sys.maxsize
        return max(_FEWEST_TOKENS, int(self._allowed_seconds / for_tokens * self._chunk_tokens))

    def observe(self, step: Step, seconds: float) -> None:
        """Drafts count as a chunk, since a device runs them like one."""
        if extra_tokens := step.token_count - len(step.spans):
            self._unweighed.append((extra_tokens, seconds))
        else:
            if 0 < self._fixed_seconds / 2 < seconds - self._decode_seconds:
                # Streams have joined, and the probes took their time for a fixed cost.
                self._note_fixed_cost(0.0)
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        while self._unweighed and self._decode_seconds:
            tokens, step_seconds = self._unweighed.popleft()
            self._weigh(tokens, max(0.0, step_seconds - self._decode_seconds))

    @property
    def _allowed_seconds(self) -> float:
        return (_STRETCH - 1) * self._decode_seconds

    def _weigh(self, extra_tokens: int, added_seconds: float) -> None:
        if extra_tokens < _PROBE_TOKENS:
            self._note_fixed_cost(added_seconds)
        elif added_seconds < self._fixed_seconds / 2:
            self._note_fixed_cost(0.0)
        if extra_tokens < _FEWEST_TOKENS - 1:
            # Drafts may spoil every probe, so any small chunk counts as a try.
            self._probes_due = max(0, self._probes_due - 1)
        elif added_seconds and not self._hides_in_fixed_cost(extra_tokens, added_seconds):
            self._note_chunk(extra_tokens, added_seconds)

    def _hides_in_fixed_cost(self, tokens: int, seconds: float) -> bool:
        """What is left of a short prompt's time is noise, and would make tokens look free."""
        is_short = tokens < self._chunk_tokens / 4
        is_in_time = seconds < self._fixed_seconds + self._allowed_seconds
        return self._fixed_seconds > 0 and is_short and is_in_time

    def _note_fixed_cost(self, seconds: float) -> None:
        self._probe_seconds.append(seconds)
        fixed = statistics.median(self._probe_seconds)
        # A small one may only mean that the first tokens ride on the reading of the weights.
        fixed = fixed if fixed > self._allowed_seconds / 2 else 0.0
        if fixed and not self._fixed_seconds:
            # Older chunks may not have paid it, and would make tokens look free.
            self._chunk_tokens, self._chunk_seconds = self._last_chunk
        self._fixed_seconds = fixed

    def _note_chunk(self, tokens: int, seconds: float) -> None:
        self._last_chunk = tokens, seconds
        self._chunk_tokens = _blend(self._chunk_tokens, tokens)
        self._chunk_seconds = _blend(self._chunk_seconds, seconds)
        if seconds - self._fixed_seconds > 0.9 * self._allowed_seconds:
            self._full_chunks_until_probe -= 1
        if not self._full_chunks_until_probe:
            self._full_chunks_until_probe = _FULL_CHUNKS_PER_PROBE
            self._probes_due = 2  # Enough to move the median.


def _blend(average: float, sample: float) -> float:
    return average + _SMOOTHING * (sample - average) if average else sample

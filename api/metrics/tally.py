"""Counts of requests, kept as plain numbers until a scrape asks for them."""

from bisect import bisect_left
from collections.abc import Sequence

# Finest where the gaps between tokens usually fall.
SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0),
    *(160.0, 640.0, 2560.0),
)
TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))


class Buckets:
    """A histogram without prometheus_client's locks and linear search, for one thread."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Not cumulative. The last is for values above every bound."""
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.first_token = Buckets(SECONDS)
        self.gaps = Buckets(SECONDS)
        self.mean_gaps = Buckets(SECONDS)
        self.durations = Buckets(SECONDS)
        self.queue_times = Buckets(SECONDS)
        self.prefill_times = Buckets(SECONDS)
        self.decode_times = Buckets(SECONDS)
        self.longest_outputs = Buckets(TOKENS)
        self.prompt_lengths = Buckets(TOKENS)
        self.output_lengths = Buckets(TOKENS)

"""A run's figures."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from headrace.load_tests.exchange import Exchange
from headrace.load_tests.generator import Run


@dataclass(frozen=True, slots=True)
class LatencyLimits:
    """What a good request stays within, in milliseconds."""

    first_token: float | None = None
    per_token: float | None = None
    gap: float | None = None
    total: float | None = None

    def met_by(self, exchange: Exchange) -> bool:
        if exchange.ended is None or exchange.error:
            return False
        total = exchange.ended - exchange.planned
        measured = (
            (self.first_token, exchange.first_token_seconds or total),
            (self.per_token, exchange.seconds_per_token or 0.0),
            (self.gap, max(exchange.gaps, default=0.0)),
            (self.total, total),
        )
        return all(limit is None or 1e3 * seconds <= limit for limit, seconds in measured)


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    rate: float | None
    concurrency: int
    seconds: float
    cut_short: bool
    requests: int
    completed: int
    unfinished: int
    """Open or waiting when the run was cut off."""
    errors: dict[str, int]
    good: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    without_usage: int
    """Completed requests whose tokens had to be counted by their frames."""
    tokens_per_frame: float | None
    requests_per_s: float
    output_tokens_per_s: float
    good_requests_per_s: float
    good_tokens_per_s: float
    first_token_ms: Spread | None
    gap_ms: Spread | None
    per_token_ms: Spread | None
    total_ms: Spread | None
    client_cpu_share: float

    @property
    def good_share(self) -> float:
        return self.good / self.requests if self.requests else 0.0


def percentile(ordered: Sequence[float], share: float) -> float:
    """By nearest rank, so it is a value that occurred, and a small sample's p99 is its worst."""
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


def summarize(run: Run, limits: LatencyLimits) -> Summary:
    exchanges = run.exchanges
    completed = [exchange for exchange in exchanges if exchange.completed]
    good = [exchange for exchange in completed if limits.met_by(exchange)]
    # What a failed request streamed was of no use, but a request that we cut off was sound.
    output_tokens = sum(each.output_tokens for each in exchanges if each.error is None)
    frames = sum(len(each.frame_times) for each in completed)
    return Summary(
        rate=run.load.rate,
        concurrency=run.load.concurrency,
        seconds=run.seconds,
        cut_short=run.cut_short,
        requests=len(exchanges),
        completed=len(completed),
        unfinished=sum(each.ended is None for each in exchanges),
        errors=dict(Counter(e.error for e in exchanges if e.error is not None).most_common()),
        good=len(good),
        prompt_tokens=sum(each.prompt_tokens for each in completed),
        cached_tokens=sum(each.cached_tokens for each in completed),
        output_tokens=output_tokens,
        without_usage=sum(each.reported_tokens is None for each in completed),
        tokens_per_frame=sum(each.output_tokens for each in completed) / frames if frames else None,
        requests_per_s=len(completed) / run.seconds,
        output_tokens_per_s=output_tokens / run.seconds,
        good_requests_per_s=len(good) / run.seconds,
        good_tokens_per_s=sum(each.output_tokens for each in good) / run.seconds,
        first_token_ms=_spread(each.first_token_seconds for each in exchanges),
        gap_ms=_spread(gap for each in exchanges for gap in each.gaps),
        per_token_ms=_spread(each.seconds_per_token for each in completed),
        total_ms=_spread(each.ended - each.planned for each in completed if each.ended),
        client_cpu_share=run.cpu_seconds / run.seconds,
    )


def _spread(seconds: Iterable[float | None]) -> Spread | None:
    ordered = sorted(1e3 * value for value in seconds if value is not None)
    if not ordered:
        return None
    return Spread(statistics.fmean(ordered), *(percentile(ordered, s) for s in (0.5, 0.9, 0.99, 1)))

"""Finds the highest arrival rate at which enough requests stay within their limits."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from headrace.load_tests.summary import Summary

MOST_PROBES = 12
# Poisson noise in a short probe is larger than this.
_PRECISION = 1.1


@dataclass(frozen=True, slots=True)
class Sweep:
    probes: list[Summary]
    highest_rate: float | None
    """The highest that passed."""
    lowest_failed_rate: float | None


async def sweep(
    probe: Callable[[float], Awaitable[Summary]], rate: float, good_share: float
) -> Sweep:
    """Double or halve `rate` until one rate has passed and one has failed, then bisect."""
    probes: list[Summary] = []
    passed = failed = None
    for _ in range(MOST_PROBES):
        probes.append(summary := await probe(rate))
        if summary.cut_short:
            break
        if summary.good_share >= good_share:
            passed = rate
        else:
            failed = rate
        if not summary.completed and not passed:
            break  # A server that refuses everything would do so at any rate.
        if passed and failed:
            if failed / passed <= _PRECISION:
                break
            rate = math.sqrt(passed * failed)
        else:
            rate = 2 * rate if passed else rate / 2
    return Sweep(probes, passed, failed)

"""Whether the server's memory stays flat once its pool and its store have filled."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

ALLOWED_GROWTH = 8 * 2**20
"""Allocators move this much without any leak."""


class Reading(NamedTuple):
    seconds: float
    resident_bytes: int
    is_full: bool


def growth(readings: Sequence[Reading]) -> float | None:
    """From the middle third of the full readings to the last third. None if there are too few."""
    sizes = [reading.resident_bytes for reading in readings if reading.is_full]
    if (third := len(sizes) // 3) < 2:
        return None
    return statistics.median(sizes[-third:]) - statistics.median(sizes[-2 * third : -third])


def memory_faults(readings: Sequence[Reading]) -> list[str]:
    if (grown := growth(readings)) is None:
        return ["the pool and the store were not full for long enough to judge memory: run longer"]
    return [f"memory grew by {grown / 2**20:.1f} MiB"] if grown > ALLOWED_GROWTH else []

"""The stats of several engines as those of one."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from headrace.results import Stats


def summed(values: Sequence[Any]) -> Any:
    """Field by field and at any depth, so that a new field of `Stats` needs no change here."""
    kind = type(values[0])
    if not is_dataclass(kind):
        return sum(values)
    names = [field.name for field in fields(kind)]
    return kind(**{name: summed([getattr(v, name) for v in values]) for name in names})


def emptied(stats: Stats) -> Stats:
    """Of an engine that is gone. Its counts stay, since a counter that falls reads as a reset."""
    return replace(
        stats, running=0, waiting=0, held_blocks=0, cached_blocks=0, free_blocks=stats.total_blocks
    )


def counts_alone(stats: Stats) -> Stats:
    """Of an engine whose successor has brought a pool of its own."""
    return replace(emptied(stats), total_blocks=0, free_blocks=0)

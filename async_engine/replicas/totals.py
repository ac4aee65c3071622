"""The stats of several engines as those of one."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from headrace.stats import Stats

_T = TypeVar("_T")


def summed(values: Sequence[_T]) -> _T:
    """Field by field and at any depth, so that a new field of `Stats` needs no change here."""
    total: _T = _summed(values)
    return total


def emptied(stats: Stats) -> Stats:
    """Of an engine that is gone. Its counts stay, since a counter that falls reads as a reset."""
    return replace(
        stats, running=0, waiting=0, held_blocks=0, cached_blocks=0, free_blocks=stats.total_blocks
    )


def counts_alone(stats: Stats) -> Stats:
    """Of an engine whose successor has brought a pool of its own."""
    return replace(emptied(stats), total_blocks=0, free_blocks=0)


def _summed(values: Sequence[Any]) -> Any:
    first = values[0]
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        return replace(first, **{n: _summed([getattr(v, n) for v in values]) for n in names})
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _summed([value[key] for value in values if key in value]) for key in keys}
    if isinstance(first, list | tuple):
        return type(first)(_summed(column) for column in zip(*values, strict=True))
    return sum(values)

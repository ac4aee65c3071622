"""Gives memory to the values of a recorded program. Two share it only if one is dead by then."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.cpu.packing import BAND, PANEL, round_up, untouched_zeros
from headrace.backends.cpu.program import Buffer, OpKind


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """The result of one op."""

    kind: OpKind
    width: int
    rows_per_token: int = 1

    @property
    def stride(self) -> int:
        # A matrix's last piece may write a band past the width. The extra panel keeps rows from
        # all falling into the same cache sets.
        return round_up(self.width, BAND) + BAND + PANEL

    def columns(self, first: int = 0, count: int = 0) -> "Columns":
        return Columns(self, first, count or self.width)


class Columns(NamedTuple):
    value: Value
    first: int
    width: int

    def buffer(self, memory: Mapping[Value, Tensor]) -> Buffer:
        start = memory[self.value].data_ptr() + self.first * torch.float32.itemsize
        return Buffer(start, self.width, self.value.stride)


def assign_memory(uses: Sequence[Sequence[Value]], tokens: int) -> dict[Value, Tensor]:
    """`uses` has the values that each op reads or writes, in the program's order."""
    last_uses = {value: index for index, values in enumerate(uses) for value in values}
    # Ops of one kind and width write the same columns, so the padding that they skip stays zero.
    free: defaultdict[tuple[OpKind, int, int], list[Tensor]] = defaultdict(list)
    memory: dict[Value, Tensor] = {}
    for index, values in enumerate(uses):
        spares = {value: free[value.kind, value.width, value.rows_per_token] for value in values}
        for value, spare in spares.items():
            if value not in memory:
                memory[value] = spare.pop() if spare else _rows(value, tokens)
        for value, spare in spares.items():
            if last_uses[value] == index:
                spare.append(memory[value])
    return memory


def _rows(value: Value, tokens: int) -> Tensor:
    return untouched_zeros(tokens * value.rows_per_token * value.stride * torch.float32.itemsize)

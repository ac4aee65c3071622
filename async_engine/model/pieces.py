"""Cuts a matrix where its rows change their form, and reads each piece in slabs."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.model.checkpoint import TensorSource, read_part
from headrace.model.quantized import INT8, Encoded, Quantized, Scheme, combined, to_int8
from headrace.model.stored import Matrix, Stored

SLAB_UNIT = 32
"""A slab starts at a multiple of so many of its piece's outputs."""


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    """Neighbouring rows of each expert, all in one form. Most matrices are a single piece."""

    matrix: Matrix
    first_row: int
    rows: int
    scheme: Scheme | None
    """None is plain floats."""
    orders: Tensor | None = None
    """[expert, column]: the input that each column of codes multiplies, if that is not its own."""

    @property
    def gated(self) -> bool:
        """Of a gated matrix that is cut, a piece has gates alone or values alone."""
        return self.matrix.gated and self.rows == self.matrix.rows

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    def size_in_bytes(self, plain_bytes: int) -> int:
        inputs = self.matrix.inputs
        row = self.scheme.bytes_in_a_row(inputs) if self.scheme else inputs * plain_bytes
        return self.matrix.experts * self.rows * row


class Slab(NamedTuple):
    expert: int
    first_output: int
    rows: Tensor | Quantized
    """[1, output, input], or for a gated piece [gates or values, output, input]."""


class MatrixReader:
    def __init__(self, matrix: Matrix, source: TensorSource, int8: bool) -> None:
        parts, others = matrix.parts, matrix.other_parts
        if others and parts[0].name not in source and others[0].name in source:
            parts = others
        self._matrix = matrix
        self._parts = [_Part(source, part) for part in parts]
        self._starts = list(accumulate((part.size // matrix.inputs for part in parts), initial=0))
        self._plain_scheme = INT8 if int8 and matrix.quantizable else None
        self.pieces = [self._piece(first, end) for first, end in pairwise(self._cuts())]

    def slabs(self, piece: Piece, size: int) -> Iterator[Slab]:
        """Each has about `size` weights in each of its halves."""
        matrix = self._matrix
        step = max(1, size // matrix.inputs // SLAB_UNIT) * SLAB_UNIT
        for expert in range(matrix.experts):
            start = expert * matrix.rows + piece.first_row
            halves = range(start, start + piece.rows, piece.outputs)
            for first in range(0, piece.outputs, step):
                count = min(step, piece.outputs - first)
                runs = [run for at in halves for run in self._runs(piece, at + first, count)]
                yield Slab(expert, first, _stacked(runs, len(halves)))

    def _cuts(self) -> list[int]:
        matrix = self._matrix
        cuts = {
            start % matrix.rows
            for start, (before, after) in zip(self._starts[1:], pairwise(self._parts), strict=False)
            if not before.has_the_form_of(after)
        } | {0, matrix.rows}
        return sorted(cuts | {matrix.outputs} if len(cuts) > 2 else cuts)

    def _piece(self, first: int, end: int) -> Piece:
        matrix = self._matrix
        starts = range(first, matrix.experts * matrix.rows, matrix.rows)
        parts = [self._parts[bisect_right(self._starts, start) - 1] for start in starts]
        # One product serves all experts, so those that differ in their scheme are widened.
        if not parts[0].scheme or any(part.scheme != parts[0].scheme for part in parts):
            return Piece(matrix, first, end - first, self._plain_scheme)
        orders = None
        if any(part.order is not None for part in parts):
            own = torch.arange(matrix.inputs)
            orders = torch.stack([own if part.order is None else part.order for part in parts])
        return Piece(matrix, first, end - first, parts[0].scheme, orders)

    def _runs(self, piece: Piece, first: int, count: int) -> Iterator[Tensor | Quantized]:
        while count:
            index = bisect_right(self._starts, first) - 1
            part, taken = self._parts[index], min(count, self._starts[index + 1] - first)
            rows = part.rows(slice(at := first - self._starts[index], at + taken))
            is_kept = part.scheme == piece.scheme and (
                part.order is None or piece.orders is not None
            )
            if not is_kept:
                floats = rows.values(part.order) if isinstance(rows, Quantized) else rows
                rows = to_int8(floats) if piece.scheme else floats
            first, count = first + taken, count - taken
            yield rows


class _Part:
    def __init__(self, source: TensorSource, stored: Stored) -> None:
        self._source, self._stored = source, stored
        *stack, outputs, inputs = stored.shape
        picks = [*stored.part, *[slice(None)] * len(stored.shape)][: len(stored.shape)]
        if stored.transposed:
            outputs, inputs, picks[-2] = inputs, outputs, picks[-1]
        self.encoded: Encoded | None = source.encoded(stored.name, *stack, outputs, inputs)
        self.scheme = self.encoded.scheme if self.encoded else None
        self.order = self.encoded.order if self.encoded else None
        self._rows = range(math.prod(stack) * outputs)
        if stack and isinstance(expert := picks[0], int):
            self._rows = self._rows[expert * outputs :][:outputs]
        if isinstance(within := picks[-2], slice):
            self._rows = self._rows[within]

    def has_the_form_of(self, other: "_Part") -> bool:
        if self.order is None or other.order is None:
            return self.scheme == other.scheme and self.order is other.order
        return self.scheme == other.scheme and torch.equal(self.order, other.order)

    def rows(self, picked: slice) -> Tensor | Quantized:
        if self.encoded:
            return self.encoded.rows(self._rows[picked])
        return read_part(self._source, self._stored).flatten(0, -2)[picked]


def _stacked(runs: list[Tensor | Quantized], halves: int) -> Tensor | Quantized:
    def stack(tensors: list[Tensor]) -> Tensor:
        joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        return torch.unflatten(joined, 0, (halves, -1))

    if quantized := [run for run in runs if isinstance(run, Quantized)]:
        return combined(quantized, stack)
    return stack([run for run in runs if isinstance(run, Tensor)])

"""Reads the weights that a description names, and has a back end place them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from headrace.model.checkpoint import TensorSource
from headrace.model.description import Model
from headrace.model.stored import Matrix, Stored, Vector

Placed = TypeVar("Placed")
Placed_co = TypeVar("Placed_co", covariant=True)

# A matrix is read in slabs, so that no large part of a model is ever in memory twice. They grow
# with the model, since a read may have to map its file again.
_SLABS_IN_A_MODEL = 512
_FEWEST_IN_A_SLAB = 1 << 18
SLAB_UNIT = 32
"""A slab starts at a multiple of so many outputs."""


class Slab(NamedTuple):
    expert: int
    first_output: int
    rows: Tensor
    """[1, output, input], or for a gated matrix [gates or values, output, input]."""


class Placer(Protocol[Placed_co]):
    """Copies weights to a device."""

    def vector(self, values: Tensor) -> Tensor: ...

    def matrix(self, matrix: Matrix, slabs: Iterable[Slab], bias: Tensor | None) -> Placed_co:
        """`bias` is [expert, row]."""


@dataclass(frozen=True, slots=True)
class Weights(Generic[Placed]):
    matrices: dict[Matrix, Placed]
    vectors: dict[Vector, Tensor]


def load_weights(model: Model, source: TensorSource, placer: Placer[Placed]) -> Weights[Placed]:
    slabs = partial(_slabs, source, max(_FEWEST_IN_A_SLAB, model.parameters // _SLABS_IN_A_MODEL))

    def head_is_the_embedding() -> bool:
        # As in transformers, a stored head outranks the config's word that the head is tied.
        if model.tied and model.head.parts[0].name not in source:
            return True
        pairs = zip(slabs(model.head), slabs(model.embedding), strict=True)
        return all(torch.equal(head.rows, table.rows) for head, table in pairs)

    matrices: dict[Matrix, Placed] = {}
    for matrix in model.parts(Matrix):
        if matrix is model.head and head_is_the_embedding():
            matrices[matrix] = matrices[model.embedding]
        else:
            bias = _joined(source, matrix.bias).view(matrix.experts, -1) if matrix.bias else None
            matrices[matrix] = placer.matrix(matrix, slabs(matrix), bias)
    vectors = {vector: placer.vector(_values(source, vector)) for vector in model.parts(Vector)}
    source.finish(model.unused)
    return Weights(matrices, vectors)


def _slabs(source: TensorSource, size: int, matrix: Matrix) -> Iterator[Slab]:
    parts, others = matrix.parts, matrix.other_parts
    if others and parts[0].name not in source and others[0].name in source:
        parts = others
    starts = list(accumulate((part.size // matrix.inputs for part in parts), initial=0))

    def rows(first: int, count: int) -> Iterator[Tensor]:
        while count:
            index = bisect_right(starts, first) - 1
            piece = _read(source, parts[index]).flatten(0, -2)[first - starts[index] :][:count]
            first, count = first + len(piece), count - len(piece)
            yield piece

    step = max(1, size // matrix.inputs // SLAB_UNIT) * SLAB_UNIT
    for expert in range(matrix.experts):
        halves = range(expert * matrix.rows, (expert + 1) * matrix.rows, matrix.outputs)
        for first in range(0, matrix.outputs, step):
            count = min(step, matrix.outputs - first)
            pieces = [piece for half in halves for piece in rows(half + first, count)]
            joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            yield Slab(expert, first, joined.reshape(len(halves), count, -1))


def _values(source: TensorSource, vector: Vector) -> Tensor:
    if not vector.parts:
        return torch.full(vector.shape, vector.offset * vector.factor, dtype=torch.float32)
    return (_joined(source, vector.parts).view(vector.shape) + vector.offset) * vector.factor


def _joined(source: TensorSource, parts: Iterable[Stored]) -> Tensor:
    return torch.cat([_read(source, part).float().flatten() for part in parts])


def _read(source: TensorSource, stored: Stored) -> Tensor:
    part = source.read(stored.name, *stored.shape)[stored.part]
    return part.mT if stored.transposed else part

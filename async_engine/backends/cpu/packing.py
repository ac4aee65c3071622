"""Lays weights out as the kernels read them (see native/program.h)."""

import contextlib
import math
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.model.pieces import Piece, Slab

PANEL = 16
BAND = 2 * PANEL
_ARENA_BYTES = 128 << 20


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def untouched_zeros(size: int, *, huge_pages: bool = False) -> Tensor:
    """Bytes that take no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Only a hint, which some systems lack.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class PackedMatrix(NamedTuple):
    words: Tensor
    scales: Tensor | None
    bias: Tensor | None


class Packer:
    def __init__(self, *, int8: bool = False) -> None:
        self._int8 = int8
        self._arena = torch.empty(0, dtype=torch.uint8)

    def vector(self, values: Tensor) -> Tensor:
        return _padded(values, -1, BAND).contiguous()

    def piece(self, piece: Piece, slabs: Iterable[Slab], bias: Tensor | None) -> PackedMatrix:
        matrix = piece.matrix
        int8, halves = self._int8 and matrix.quantizable, matrix.rows // matrix.outputs
        inputs_per_word, rows = 4 if int8 else 2, halves * round_up(matrix.outputs, BAND // halves)
        inputs = round_up(matrix.inputs, inputs_per_word)
        shape = matrix.experts, rows // PANEL, inputs // inputs_per_word, PANEL
        words = (
            self._allocate(math.prod(shape) * torch.int32.itemsize).view(torch.int32).view(shape)
        )
        scales = torch.empty(matrix.experts, rows, dtype=torch.float32) if int8 else None
        for expert, first_output, slab in slabs:
            weight, first = _banded(slab.to(torch.bfloat16)), halves * first_output
            weight = _padded(weight, 1, inputs_per_word).contiguous()
            if scales is not None:
                weight, scales[expert, first : first + len(weight)] = quantize(weight)
                weight = weight.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1)
            panels = weight.view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
            words[expert, first // PANEL :][: len(panels)] = panels
        if bias is not None:
            bias = torch.stack([_banded(row.view(halves, -1)) for row in bias])
        return PackedMatrix(words, scales, bias)

    def _allocate(self, size: int) -> Tensor:
        # Every step reads every weight. Side by side they fill huge pages, which spares the TLB.
        if size > len(self._arena):
            self._arena = untouched_zeros(max(size, _ARENA_BYTES), huge_pages=True)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and a float32 scale for each row of them."""
    scales = weight.abs().amax(1).float() / 127
    divisors = scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    return weight.div(divisors).round_().to(torch.int8), scales


def _banded(halves: Tensor) -> Tensor:
    """Whole bands of rows. Gates and values alternate by panel, so that one band holds both."""
    share = BAND // len(halves)
    runs = torch.unflatten(_padded(halves, 1, share), 1, (-1, share))
    return runs.transpose(0, 1).flatten(0, 2)


def _padded(values: Tensor, dim: int, unit: int) -> Tensor:
    shape = list(values.shape)
    shape[dim] = -shape[dim] % unit
    return torch.cat((values, values.new_zeros(shape)), dim) if shape[dim] else values

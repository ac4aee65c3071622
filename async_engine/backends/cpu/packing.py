"""Lays weights out as the kernels read them (see native/program.h)."""

import contextlib
import math
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.cpu.program import MatrixFields
from headrace.backends.cpu.words import padded, row_layout, row_words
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


class PackedPiece(NamedTuple):
    piece: Piece
    fields: MatrixFields
    tensors: list[Tensor]
    """What the fields point to."""


class Packer:
    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)

    def vector(self, values: Tensor) -> Tensor:
        return padded(values, -1, BAND).contiguous()

    def piece(self, piece: Piece, slabs: Iterable[Slab], bias: Tensor | None) -> PackedPiece:
        fields, halves = row_layout(piece.scheme, piece.matrix.inputs), piece.rows // piece.outputs
        panels = halves * round_up(piece.outputs, BAND // halves) // PANEL
        shape = piece.matrix.experts, panels, fields.depth, PANEL
        words = (
            self._allocate(math.prod(shape) * torch.int32.itemsize).view(torch.int32).view(shape)
        )
        # Gates and values alternate by panel, so that one band holds both.
        by_half = torch.unflatten(words, 1, (-1, halves)).transpose(1, 2)
        for expert, first_output, rows in slabs:
            first_word = 0
            for run in row_words(rows):
                run = torch.unflatten(padded(run, 1, PANEL), 1, (-1, PANEL)).mT
                target = by_half[expert].narrow(1, first_output // PANEL, run.shape[1])
                target.narrow(2, first_word, run.shape[2]).copy_(run)
                first_word += run.shape[2]
        tensors = {"words": words}
        if bias is not None:
            tensors["bias"] = torch.stack([_banded(row.view(halves, -1)) for row in bias])
        if piece.orders is not None:
            tensors["orders"] = piece.orders.int().contiguous()
        for name, tensor in tensors.items():
            setattr(fields, name, tensor.data_ptr())
        return PackedPiece(piece, fields, list(tensors.values()))

    def _allocate(self, size: int) -> Tensor:
        # Every step reads every weight. Side by side they fill huge pages, which spares the TLB.
        if size > len(self._arena):
            self._arena = untouched_zeros(max(size, _ARENA_BYTES), huge_pages=True)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken


def _banded(halves: Tensor) -> Tensor:
    share = BAND // len(halves)
    return padded(halves, 1, share).view(len(halves), -1, share).transpose(0, 1).flatten()

"""Lays weights out as the kernels read them (see native/program.h)."""

import contextlib
import math
import mmap
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.cpu.program import MatrixFields
from headrace.backends.cpu.words import padded, row_layout, write_rows
from headrace.backends.torch_threads import own_torch_threads, set_own_torch_threads
from headrace.model.checkpoint import TensorSource
from headrace.model.description import Model
from headrace.model.pieces import Piece, Slab
from headrace.model.weights import Weights, load_weights

PANEL = 16
BAND = 2 * PANEL
_ARENA_BYTES = 128 << 20
_MOST_UNWRITTEN_SLABS = 2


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


def pack_weights(
    model: Model, source: TensorSource, int8: bool, threads: int
) -> Weights[PackedPiece]:
    # One core writes a slab while the others read the next. More threads than cores would be far
    # slower, since torch's spin while they wait for each other.
    writer = ThreadPoolExecutor(1, "packer", set_own_torch_threads, (1,))
    with own_torch_threads(max(1, threads - 1)), writer:
        packer = _Packer(writer)
        weights = load_weights(model, source, packer, int8)
        packer.wait()
    return weights


class _Packer:
    def __init__(self, writer: Executor) -> None:
        self._writer = writer
        self._writes: deque[Future[None]] = deque()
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
            target = by_half[expert, :, first_output // PANEL :]
            self._writes.append(self._writer.submit(write_rows, rows, target))
            self.wait(_MOST_UNWRITTEN_SLABS)
        tensors = {"words": words}
        if bias is not None:
            tensors["bias"] = torch.stack([_banded(row.view(halves, -1)) for row in bias])
        if piece.orders is not None:
            tensors["orders"] = piece.orders.int().contiguous()
        for name, tensor in tensors.items():
            setattr(fields, name, tensor.data_ptr())
        return PackedPiece(piece, fields, list(tensors.values()))

    def wait(self, until_left: int = 0) -> None:
        while len(self._writes) > until_left:
            self._writes.popleft().result()

    def _allocate(self, size: int) -> Tensor:
        # Every step reads every weight. Side by side they fill huge pages, which spares the TLB.
        if size > len(self._arena):
            self._arena = untouched_zeros(max(size, _ARENA_BYTES), huge_pages=True)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken


def _banded(halves: Tensor) -> Tensor:
    share = BAND // len(halves)
    return padded(halves, 1, share).view(len(halves), -1, share).transpose(0, 1).flatten()

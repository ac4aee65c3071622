"""Lays weights out as the kernels read them (see native/program.h)."""

import contextlib
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16
BAND = 2 * PANEL
_SLAB_BYTES = 128 << 20


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def untouched_zeros(size: int, *, huge_pages: bool = False) -> Tensor:
    """Bytes that take no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Only a hint, which some systems lack.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    words: Tensor
    scales: Tensor | None
    bias: Tensor | None
    inputs: int
    outputs: int


class Packer:
    def __init__(self, *, int8: bool = False) -> None:
        self._int8 = int8
        self._slab = torch.empty(0, dtype=torch.uint8)

    def vector(self, values: Tensor) -> Tensor:
        return _padded(values.to(torch.float32, copy=True), BAND)

    def matrix(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> PackedMatrix:
        outputs, inputs = weight.shape
        weight, scales = _banded(weight.to(torch.bfloat16).contiguous(), gated), None
        if missing := -inputs % (4 if self._int8 else 2):
            weight = functional.pad(weight, (0, missing))
        if self._int8:
            weight, scales = quantize(weight)
            weight = weight.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1)
        panels = weight.view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
        words = self._allocate(weight.nbytes).view(torch.int32).view(panels.shape).copy_(panels)
        bias = None if bias is None else self.vector(_banded(bias, gated))
        return PackedMatrix(words, scales, bias, inputs, outputs // 2 if gated else outputs)

    def _allocate(self, size: int) -> Tensor:
        # Every step reads every weight. In slabs they fill huge pages, which spares the TLB.
        if size > len(self._slab):
            self._slab = untouched_zeros(max(size, _SLAB_BYTES), huge_pages=True)
        taken, self._slab = self._slab[:size], self._slab[size:]
        return taken


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and a float32 scale for each row of them."""
    scales = weight.abs().amax(1).float() / 127
    quantized = torch.empty(weight.shape, dtype=torch.int8)
    divisors = scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    # A piece at a time, since a float32 copy of a large table would double the memory needed.
    for target, rows, divisor in zip(
        *(t.split(1024) for t in (quantized, weight, divisors)), strict=True
    ):
        target.copy_(rows.div(divisor).round_())
    return quantized, scales


def _banded(rows: Tensor, gated: bool) -> Tensor:
    """Whole bands of rows. Gates and values alternate by panel, so that one band holds both."""
    if not gated:
        return _padded(rows, BAND)
    halves = [_padded(half, PANEL).unflatten(0, (-1, PANEL)) for half in rows.chunk(2)]
    return torch.stack(halves, dim=1).flatten(0, 2)


def _padded(rows: Tensor, unit: int) -> Tensor:
    missing = -len(rows) % unit
    return torch.cat((rows, rows.new_zeros(missing, *rows.shape[1:]))) if missing else rows

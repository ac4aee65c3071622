"""The products of dense matrices.

cuBLAS multiplies plain weights. A few rows cost only the reading of the weights, so a kernel
unpacks those in registers. For many rows they are unpacked a strip at a time, for cuBLAS.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from headrace.backends.cuda.batch import FUSED
from headrace.backends.cuda.packing import Packed, Placed
from headrace.backends.cuda.row_kernels import COLUMN_TILE, column_tiles, reordered
from headrace.backends.cuda.weight_tiles import weight_tile
from headrace.model.stored import Matrix

SCRATCH_BYTES = 64 << 20
# Nothing prefetches the factors, so it takes other programs to hide the wait for them.
_PROGRAMS_PER_PROCESSOR = 4
_UNPACKED_TILE = 16, 256
_SHORT_ROWS, _TALL_ROWS = 16, 64
# Each tile of rows unpacks the weights again. Past two, one trip through the scratch costs less.
_MOST_ROWS_IN_REGISTERS = 2 * _TALL_ROWS


class Tile(NamedTuple):
    """What a program multiplies in one pass of its loop."""

    rows: int
    outputs: int
    inputs: int
    warps: int


class Products:
    def __init__(
        self,
        matrices: Iterable[tuple[Matrix, Sequence[Placed]]],
        dtype: torch.dtype,
        device: torch.device,
        processors: int,
    ) -> None:
        strips = [
            min(piece.rows, _strip_rows(matrix.inputs, dtype)) * matrix.inputs
            for matrix, pieces in matrices
            for piece in pieces
            if isinstance(piece.weight, Packed)
        ]
        # All products share it, which the stream's order makes safe.
        self._scratch = torch.empty(max(strips, default=0), dtype=dtype, device=device)
        self._programs = processors * _PROGRAMS_PER_PROCESSOR

    def multiply(self, x: Tensor, pieces: Sequence[Placed], out: Tensor) -> Tensor:
        first = 0
        for rows, weight, bias, orders in pieces:
            own, inputs = out[:, first : first + rows], reordered(x, orders)
            if isinstance(weight, Tensor):
                _by_cublas(inputs, weight, bias, own)
            elif len(x) <= _MOST_ROWS_IN_REGISTERS:
                self._in_registers(inputs, weight, bias, own)
            else:
                self._through_scratch(inputs, weight, bias, own)
            first += rows
        return out

    def _in_registers(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        (rows, inputs), outputs = x.shape, out.shape[1]
        tile = _tile(x, weight.unit.value)
        strips, passes = cdiv(outputs, tile.outputs), cdiv(inputs, tile.inputs)
        # With too few strips, several programs share each one's inputs.
        wanted = 1 if rows == 1 else max(1, self._programs // strips)
        passes_each = cdiv(passes, wanted)
        splits = cdiv(passes, passes_each)
        sums = out if splits == 1 else x.new_empty(rows * splits, outputs, dtype=torch.float32)
        _packed_product[strips * cdiv(rows, tile.rows), splits](
            x,
            weight,
            bias,
            sums,
            rows,
            sums.stride(0),
            outputs,
            inputs,
            splits,
            passes_each * tile.inputs,
            tile.rows,
            tile.outputs,
            tile.inputs,
            num_warps=tile.warps,
            num_stages=3,
            **FUSED,
        )
        if splits > 1:
            _add_splits[column_tiles(out)](sums, out, out.stride(0), outputs, splits, **FUSED)

    def _through_scratch(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        inputs, outputs = x.shape[1], out.shape[1]
        step, (row_block, input_block) = _strip_rows(inputs, x.dtype), _UNPACKED_TILE
        for first in range(0, outputs, step):
            rows = min(step, outputs - first)
            strip = self._scratch[: rows * inputs].view(rows, inputs)
            _unpack[cdiv(rows, row_block) * cdiv(inputs, input_block),](
                weight, strip, first, rows, inputs, row_block, input_block, **FUSED
            )
            own = slice(first, first + rows)
            _by_cublas(x, strip, None if bias is None else bias[own], out[:, own])


def _tile(x: Tensor, unit: int) -> Tile:
    rows, inputs = x.shape
    if rows > 1:
        return Tile(_SHORT_ROWS if rows <= _SHORT_ROWS else _TALL_ROWS, 64, 256 // x.itemsize, 4)
    # One row needs no tensor cores, so its strips can be thin enough to fill the GPU by themselves.
    # A thread takes a unit of four outputs, and a program has as many warps as a row keeps busy.
    loads = cdiv(inputs, 32 * unit)
    warps = next(warps for warps in (4, 2, 1) if -loads % warps <= loads // 7)
    units = min(warps * 32, triton.next_power_of_2(cdiv(inputs, unit)))
    return Tile(1, 4 * warps * 32 // units, units * unit, warps)


def _strip_rows(inputs: int, dtype: torch.dtype) -> int:
    """A power of two, which cuBLAS's tiles divide."""
    return triton.next_power_of_2(SCRATCH_BYTES // (inputs * dtype.itemsize) + 1) // 2 or 1


def _by_cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


# Triton would otherwise compile it again for a multiple of 16.
@triton.jit(do_not_specialize=["rows"])
def _packed_product(
    x: tl.tensor,  # [rows, inputs]
    weight: Packed,
    bias: tl.tensor | None,
    sums: tl.tensor,  # out: [rows * splits, outputs]
    rows: tl.tensor,
    stride: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    splits: tl.constexpr,
    split_inputs: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    """A program takes a strip of outputs, for a tile of rows and one split of the inputs."""
    # Neighbours share a strip, so that the second finds its weights in the cache.
    tiles, split = tl.cdiv(rows, row_block), tl.program_id(1)
    members = tl.program_id(0) % tiles * row_block + tl.arange(0, row_block)
    columns = tl.program_id(0) // tiles * output_block + tl.arange(0, output_block)
    weight_rows = tl.minimum(columns, outputs - 1).to(tl.int64)
    present = (members < rows)[None, :]
    units: tl.constexpr = input_block // weight.unit
    total = tl.zeros((output_block, units if row_block == 1 else row_block), tl.float32)
    for done in range(0, split_inputs, input_block):
        first = split * split_inputs + done
        tile = weight_tile(weight, weight_rows, first, inputs, input_block)
        if row_block == 1:
            # Each thread sums its own unit, so threads need not talk until the end.
            by_unit = tile.reshape(output_block, units, weight.unit)
            total += tl.sum(by_unit * _by_unit(x, first, inputs, units, weight.unit), 2)
        else:
            depths = (first + tl.arange(0, input_block))[:, None]
            x_tile = tl.load(
                x + members[None, :] * inputs + depths, present & (depths < inputs), 0.0
            )
            # The weights are the left side, whose tile the tensor cores want to be the taller.
            total = tl.dot(tile.to(x_tile.dtype), x_tile, total, input_precision="ieee")
    if row_block == 1:
        total = tl.sum(total, 1, keep_dims=True)
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + weight_rows).to(tl.float32), 0.0)[:, None]
    targets = sums + (members * splits + split)[None, :] * stride + columns[:, None]
    tl.store(targets, total, present & (columns < outputs)[:, None])


@triton.jit
def _by_unit(
    x: tl.tensor, first: tl.tensor, inputs: tl.constexpr, units: tl.constexpr, unit: tl.constexpr
) -> tl.tensor:
    """[1, unit, input]. Triton would spread a single load's units over several threads each."""
    columns = (first + tl.arange(0, units) * unit)[None, :, None] + tl.arange(0, 8)
    runs = _two_runs(x, columns, inputs)
    if unit == 32:
        runs = tl.join(runs, _two_runs(x, columns + 16, inputs)).permute(0, 1, 4, 3, 2)
    else:
        runs = runs.permute(0, 1, 3, 2)
    return runs.reshape(1, units, unit).to(tl.float32)


@triton.jit
def _two_runs(x: tl.tensor, columns: tl.tensor, inputs: tl.constexpr) -> tl.tensor:
    later = columns + 8
    return tl.join(
        tl.load(x + columns, columns < inputs, 0.0), tl.load(x + later, later < inputs, 0.0)
    )


@triton.jit
def _add_splits(
    sums: tl.tensor,  # [rows, splits, outputs]
    out: tl.tensor,
    stride: tl.constexpr,
    outputs: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """Atomic adds would save this launch, but their order would change from run to run."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    total = tl.zeros((COLUMN_TILE,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(sums + (row * splits + split) * outputs + columns, columns < outputs, 0.0)
    tl.store(out + row * stride + columns, total, columns < outputs)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _unpack(
    weight: Packed,
    strip: tl.tensor,  # out: [rows, inputs]
    first_row: tl.tensor,
    rows: tl.tensor,
    inputs: tl.constexpr,
    row_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    across: tl.constexpr = (inputs + input_block - 1) // input_block
    members = tl.program_id(0) // across * row_block + tl.arange(0, row_block)
    first = tl.program_id(0) % across * input_block
    weight_rows = (first_row + tl.minimum(members, rows - 1)).to(tl.int64)
    tile = weight_tile(weight, weight_rows, first, inputs, input_block)
    members, columns = members[:, None], (first + tl.arange(0, input_block))[None, :]
    tl.store(strip + members * inputs + columns, tile, (members < rows) & (columns < inputs))

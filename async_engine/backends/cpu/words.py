"""Turns each row of a matrix into the words that the kernels read (see native/codes.h)."""

import torch
from torch import Tensor

from headrace.backends.cpu.library import library
from headrace.backends.cpu.program import Form, LevelFields, MatrixFields
from headrace.model.quantized import Quantized, Scheme

_FORMS = {4: Form.FOUR_BITS, 5: Form.FIVE_BITS, 6: Form.SIX_BITS, 8: Form.EIGHT_BITS}
_FACTOR_TYPES = torch.float16, torch.bfloat16, torch.float32
_WORD = torch.int32.itemsize
_WHOLE_ROW = 1 << 30


def input_unit(scheme: Scheme) -> int:
    """So many inputs are rounded with one scale."""
    # Eight bits in blocks are so exact that rounding inputs by 32 would be most of the error.
    is_fine = scheme.bits == 8 and scheme.scale.block and not scheme.is_float
    return 16 if is_fine else scheme.unit


def row_layout(scheme: Scheme | None, inputs: int) -> MatrixFields:
    """All fields but the pointers."""

    def words(inputs_each: int, bytes_each: int) -> int:
        return -(-inputs // (inputs_each or inputs) * bytes_each // _WORD)

    if not scheme:
        return MatrixFields(form=Form.BF16, depth=words(1, torch.bfloat16.itemsize))
    fields = MatrixFields(form=Form.FLOAT8 if scheme.is_float else _FORMS[scheme.bits])
    unit = input_unit(scheme)
    fields.depth, fields.zero = words(unit, unit * scheme.bits // 8), scheme.zero
    if unit != scheme.unit:
        fields.form = Form.FINE_EIGHT_BITS
    if scheme.table:
        # The products take unsigned weights.
        fields.zero = -min(scheme.table)
        fields.table[:] = [value + fields.zero for value in scheme.table]
        fields.form = Form.NARROW_TABLE if max(fields.table) < 32 else Form.WIDE_TABLE
    for name, (dtype, block, group) in zip(("scale", "offset"), scheme.levels, strict=False):
        first_step = fields.depth + words(block, dtype.itemsize)
        units = block // unit or _WHOLE_ROW, group // unit
        level = LevelFields(_FACTOR_TYPES.index(dtype), *units, fields.depth, first_step)
        setattr(fields, name, level)
        fields.depth = first_step + (words(group, 1) if group else 0)
    return fields


def write_rows(rows: Tensor | Quantized, panels: Tensor) -> None:
    """From [half, row, input] to [half, panel, word, output]."""
    if isinstance(rows, Quantized):
        numbers = [each for level in rows.levels for each in level if each is not None]
        runs = [(padded(rows.codes, -1, input_unit(rows.scheme)), rows.scheme.bits)]
    else:
        numbers, runs = [rows.to(torch.bfloat16)], []
    runs += [(padded(each, -1, _WORD // each.itemsize), 8) for each in numbers]
    first_word = 0
    for run, bits in runs:
        row_bytes = run.shape[-1] * run.itemsize
        words = row_bytes * bits // 8 // _WORD
        # The library checks no bounds, and narrow does.
        count = -(-run.shape[1] // panels.shape[-1])
        targets = panels.narrow(1, 0, count).narrow(2, first_word, words)
        for half, target in zip(run.contiguous(), targets, strict=True):
            library().headrace_place(
                half.data_ptr(), len(half), row_bytes, bits, target.data_ptr(), target.stride(0)
            )
        first_word += words


def padded(values: Tensor, dim: int, unit: int) -> Tensor:
    shape = list(values.shape)
    shape[dim] = -shape[dim] % unit
    return torch.cat((values, values.new_zeros(shape)), dim) if shape[dim] else values

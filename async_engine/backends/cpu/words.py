"""Turns each row of a matrix into the words that the kernels read (see native/codes.h)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.backends.cpu.program import Form, LevelFields, MatrixFields
from headrace.model.quantized import Quantized, Scheme

_FORMS = {4: Form.FOUR_BITS, 5: Form.FIVE_BITS, 6: Form.SIX_BITS, 8: Form.EIGHT_BITS}
_FACTOR_TYPES = torch.float16, torch.bfloat16, torch.float32
_WORD = torch.int32.itemsize
_WHOLE_ROW = 1 << 30
_EACH_BYTE = 0x01010101


def row_layout(scheme: Scheme | None, inputs: int) -> MatrixFields:
    """All fields but the pointers."""

    def words(inputs_each: int, bytes_each: int) -> int:
        return -(-inputs // (inputs_each or inputs) * bytes_each // _WORD)

    if not scheme:
        return MatrixFields(form=Form.BF16, depth=words(1, torch.bfloat16.itemsize))
    fields = MatrixFields(form=Form.FLOAT8 if scheme.is_float else _FORMS[scheme.bits])
    fields.depth, fields.zero = words(scheme.unit, scheme.unit * scheme.bits // 8), scheme.zero
    if scheme.table:
        # The products take unsigned weights.
        fields.zero = -min(scheme.table)
        fields.table[:] = [value + fields.zero for value in scheme.table]
        fields.form = Form.NARROW_TABLE if max(fields.table) < 32 else Form.WIDE_TABLE
    for name, (dtype, block, group) in zip(("scale", "offset"), scheme.levels, strict=False):
        first_step = fields.depth + words(block, dtype.itemsize)
        units = block // scheme.unit or _WHOLE_ROW, group // scheme.unit
        level = LevelFields(_FACTOR_TYPES.index(dtype), *units, fields.depth, first_step)
        setattr(fields, name, level)
        fields.depth = first_step + (words(group, 1) if group else 0)
    return fields


def row_words(rows: Tensor | Quantized) -> Iterator[Tensor]:
    """The rows' words in runs, each [..., row, word]."""
    if not isinstance(rows, Quantized):
        yield _as_words(rows.to(torch.bfloat16))
        return
    yield _packed(_as_words(padded(rows.codes, -1, rows.scheme.unit)), rows.scheme)
    for level in rows.levels:
        yield from (_as_words(numbers) for numbers in level if numbers is not None)


def padded(values: Tensor, dim: int, unit: int) -> Tensor:
    shape = list(values.shape)
    shape[dim] = -shape[dim] % unit
    return torch.cat((values, values.new_zeros(shape)), dim) if shape[dim] else values


def _as_words(numbers: Tensor) -> Tensor:
    flat = padded(numbers, -1, _WORD // numbers.itemsize).flatten().contiguous()
    # A file may hold a tensor at any address.
    aligned = flat.clone() if flat.storage_offset() * flat.itemsize % _WORD else flat
    return aligned.view(torch.int32).view(*numbers.shape[:-1], -1)


def _packed(words: Tensor, scheme: Scheme) -> Tensor:
    if scheme.bits == 8:
        return words
    low = words if scheme.bits == 4 else words & 15 * _EACH_BYTE
    nibbles = torch.add(low[..., 0::2], low[..., 1::2], alpha=16)
    if scheme.bits == 4:
        return nibbles
    above, width = (words - low) >> 4, scheme.bits - 4
    while width < 8:
        above, width = torch.add(above[..., 0::2], above[..., 1::2], alpha=1 << width), 2 * width
    by_unit = torch.unflatten(nibbles, -1, (above.shape[-1], -1))
    return torch.cat((by_unit, above[..., None]), -1).flatten(-2)

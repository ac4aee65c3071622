"""Rows of codes with a scale, and perhaps a zero point, for each group of inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.formats.weight_format import FileTensor, FileTensors
from headrace.model.quantized import Factors, Level, Quantized, Scheme

RowReader = Callable[[Tensor], Tensor]
"""From the numbers of some rows to [row, ...]."""


@dataclass(frozen=True, slots=True)
class GroupedRows:
    """A weight is scale * (value - zero point)."""

    scheme: Scheme
    codes: RowReader
    """In uint8, and in the inputs' own order."""
    scales: RowReader
    zeros: RowReader | None = None
    """In int8, counted from the scheme's `zero`. None says that they are all 0."""
    order: Tensor | None = None

    def rows(self, picked: range) -> Quantized:
        rows = torch.arange(picked.start, picked.stop, picked.step)
        codes = self.codes(rows)
        if self.order is not None:
            codes = codes.gather(1, self.order.expand_as(codes))
        scales = self.scales(rows).contiguous()
        offsets = (Factors(-scales, self.zeros(rows).contiguous()),) if self.zeros else ()
        return Quantized(self.scheme, codes.contiguous(), (Factors(scales), *offsets))


def group_count(group: int, inputs: int) -> int:
    """A `group` below 1 is the whole row."""
    return -(-inputs // group) if group > 0 else 1


def integer_scheme(
    bits: int, group: int, inputs: int, dtype: torch.dtype, symmetric: bool
) -> Scheme:
    """Codes are counted from the middle of their range, where int8 holds any zero point."""
    block = _block(group, inputs, 16 if bits <= 6 else 32)
    kept = 6 if block % 32 else 8 if bits == 7 else max(bits, 4)
    offset = Level(dtype, block, block or inputs + -inputs % 32)
    return Scheme(kept, Level(dtype, block), None if symmetric else offset, zero=1 << bits - 1)


def float_scheme(group: int, inputs: int, dtype: torch.dtype) -> Scheme:
    return Scheme(8, Level(dtype, _block(group, inputs, 32)), is_float=True)


def centred(zeros: Tensor, bits: int) -> Tensor:
    """From the codes of zero points to `GroupedRows.zeros`."""
    return (zeros.short() - (1 << bits - 1)).to(torch.int8)


def rows_of(tensor: FileTensor, outputs: int, height: int = 1) -> RowReader:
    """Of [..., row, column], where `height` of a matrix's `outputs` share a row."""

    def read(rows: Tensor) -> Tensor:
        at = rows // outputs * group_count(height, outputs) + rows % outputs // height
        return tensor.read().flatten(0, -2).index_select(0, at)

    return read


def read_order(tensors: FileTensors, name: str, group: int, inputs: int) -> Tensor | None:
    """The tensor has each input's group."""
    groups = tensors.find(name, (torch.int32, torch.int64), inputs).read().long()
    plain = torch.arange(inputs) // (group if 0 < group < inputs else inputs)
    # compressed-tensors leaves -1 where nothing was reordered.
    if torch.equal(groups, plain) or bool((groups == -1).all()):
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, plain):
        raise LoadError(f"{name} does not make groups of {group} inputs, as config.json says")
    return order


def _block(group: int, inputs: int, unit: int) -> int:
    if group_count(group, inputs) == 1:
        return 0
    if group % unit:
        raise LoadError(
            f"config.json gives a scale to each group of {group} weights, "
            f"but headrace needs a multiple of {unit}"
        )
    return group

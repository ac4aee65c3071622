"""MXFP4, as in gpt-oss's experts: 4-bit floats, with a power of two for each 32 of them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.formats.packing import unpack_rows
from headrace.model.formats.rows import GroupedRows, rows_of
from headrace.model.formats.weight_format import FileTensors, WeightFormat
from headrace.model.quantized import MXFP4, MXFP4_SCALES

_GROUP = MXFP4.scale.block


def describe(path: Path, settings: dict[str, Any]) -> WeightFormat:
    return WeightFormat(_companions, (_Mxfp4(),))


class _Mxfp4:
    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> GroupedRows:
        *stack, outputs, inputs = shape
        if inputs % _GROUP:
            raise LoadError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of {_GROUP}")
        grid = *stack, outputs, inputs // _GROUP
        blocks_name, scales_name = _companions(name)
        blocks = tensors.find(blocks_name, (torch.uint8,), *grid, _GROUP // 2)
        exponents = rows_of(tensors.find(scales_name, (torch.uint8,), *grid), outputs)

        def codes(rows: Tensor) -> Tensor:
            return unpack_rows(blocks.read().view(-1, inputs // 2).index_select(0, rows), 4, inputs)

        return GroupedRows(MXFP4, codes, lambda rows: MXFP4_SCALES[exponents(rows).int()])


def _companions(name: str) -> tuple[str, ...]:
    return f"{name}_blocks", f"{name}_scales"

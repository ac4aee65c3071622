"""compressed-tensors, which llm-compressor writes: packed integers, int8 or FP8."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import refuse_settings
from headrace.model.formats.fp8 import Fp8Blocks, Size
from headrace.model.formats.packing import unpack_columns, unpack_rows, words_for
from headrace.model.formats.rows import (
    GroupedRows,
    RowReader,
    centred,
    group_count,
    integer_scheme,
    read_order,
    rows_of,
)
from headrace.model.formats.weight_format import FLOATS, FileTensors, Layout, WeightFormat

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_WEIGHTS: dict[str, tuple[object, ...]] = {
    "type": ("int", "float"),
    "num_bits": tuple(range(2, 9)),
    "strategy": ("tensor", "channel", "group", "block"),
    "dynamic": (False,),
}
_FLOAT_WEIGHTS: dict[str, tuple[object, ...]] = {
    "num_bits": (8,),
    "symmetric": (True,),
    "scale_dtype": tuple(map(str, FLOATS)),
}


@dataclass(frozen=True, slots=True)
class _Group:
    weights: dict[str, Any] | None = None
    format: str | None = None


@dataclass(frozen=True, slots=True)
class _Settings:
    config_groups: dict[str, _Group] | None = None
    format: str = "dense"
    sparsity_config: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class _Weights:
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    @property
    def block(self) -> tuple[int, int]:
        """So many outputs and inputs share a scale. 0 is all of them."""
        if self.block_structure:
            return self.block_structure
        if self.strategy == "tensor" or not (self.strategy or self.group_size):
            return 0, 0
        return 1, self.group_size or 0

    @property
    def is_reordered(self) -> bool:
        """The other orders only guided the rounding."""
        return self.actorder in (True, "group", "dynamic")

    @property
    def assumptions(self) -> tuple[bool, bool, int]:
        """Of two settings that fit the same tensors, the lesser ignores none of them."""
        return self.symmetric, not self.is_reordered, -self.num_bits


def describe(path: Path, settings: dict[str, Any]) -> WeightFormat:
    refuse_settings(path, settings, {"transform_config": ({},), "moe_sparsity_config": ({},)})
    whole = msgspec.convert(settings, _Settings)
    # A dense one only says how many of the weights are 0.
    sparsity = {"sparsity_config's format": (whole.sparsity_config or {}).get("format")}
    refuse_settings(path, sparsity, dict.fromkeys(sparsity, ("dense",)))
    kinds = []
    for group in (whole.config_groups or {}).values():
        if group.weights is not None:
            stored = group.format or whole.format
            refuse_settings(path, {"format": stored}, {"format": _FORMATS})
            is_float = group.weights.get("type") == "float"
            refuse_settings(path, group.weights, _WEIGHTS | (_FLOAT_WEIGHTS if is_float else {}))
            kinds.append((msgspec.convert(group.weights, _Weights), stored == _PACKED))
    kinds.sort(key=lambda kind: kind[0].assumptions)
    layouts: list[Layout] = [
        Fp8Blocks(*each.block, "_scale") if each.type == "float" else _Integers(each, is_packed)
        for each, is_packed in dict.fromkeys(kinds)
    ]
    return WeightFormat(lambda name: (f"{name}_packed", f"{name}_scale"), tuple(layouts))


@dataclass(frozen=True, slots=True)
class _Integers:
    weights: _Weights
    is_packed: bool

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> GroupedRows:
        weights, (*stack, outputs, inputs) = self.weights, shape
        height, width = weights.block[0] or outputs, weights.block[1]
        grid = *stack, group_count(height, outputs), group_count(width, inputs)
        codes = (self._packed if self.is_packed else self._bytes)(tensors, name, shape)
        scales = tensors.find(f"{name}_scale", FLOATS, *grid)
        zeros = order = None
        if not weights.symmetric:
            zeros = self._zeros(tensors, f"{name}_zero_point", grid, outputs, height)
        if f"{name}_g_idx" in tensors or weights.is_reordered:
            order = read_order(tensors, f"{name}_g_idx", width, inputs)
        scheme = integer_scheme(weights.num_bits, width, inputs, scales.dtype, weights.symmetric)
        return GroupedRows(scheme, codes, rows_of(scales, outputs, height), zeros, order)

    def _packed(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> RowReader:
        bits, (*stack, outputs, inputs) = self.weights.num_bits, shape
        words = words_for(inputs, bits)
        packed = tensors.find(f"{name}_packed", (torch.int32,), *stack, outputs, words)
        said = tensors.find(f"{name}_shape", (torch.int32, torch.int64), len(shape)).read()
        if (stored := tuple(said.tolist())) != shape:
            raise LoadError(f"{name}_shape holds {stored} but config.json says {shape}")
        read = rows_of(packed, outputs)
        return lambda rows: unpack_rows(read(rows), bits, inputs)

    def _bytes(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> RowReader:
        bits = self.weights.num_bits
        read = rows_of(tensors.find(name, (torch.int8,), *shape), shape[-2])

        def codes(rows: Tensor) -> Tensor:
            shifted = read(rows).view(torch.uint8) + (1 << bits - 1)
            if bits < 8 and int(shifted.max()) >> bits:
                raise LoadError(f"{name} has values beyond the {bits} bits that config.json says")
            return shifted

        return codes

    def _zeros(
        self, tensors: FileTensors, name: str, grid: tuple[int, ...], outputs: int, height: int
    ) -> RowReader:
        # They are packed only where each output has its own, and early releases never did so.
        if not self.is_packed or tensors.dtype(name) == torch.int8:
            return rows_of(tensors.find(name, (torch.int8,), *grid), outputs, height)
        bits = self.weights.num_bits
        words = words_for(outputs, bits)
        packed = tensors.find(name, (torch.int32,), *grid[:-2], words, grid[-1])

        def read(rows: Tensor) -> Tensor:
            first_bits = rows // outputs * words * 32 + rows % outputs * bits
            return centred(unpack_columns(packed.read().flatten(0, -2), bits, first_bits), bits)

        return read

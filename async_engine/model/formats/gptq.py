"""GPTQ. A word of `qweight` holds neighbouring inputs, and one of `qzeros` neighbouring outputs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import refuse_settings
from headrace.model.formats.packing import unpack_columns, unpack_rows, words_for
from headrace.model.formats.rows import (
    GroupedRows,
    RowReader,
    centred,
    group_count,
    integer_scheme,
    read_order,
)
from headrace.model.formats.weight_format import FLOATS, FileTensors, WeightFormat

_VERSIONS = ("gptq", "gptq_v2")
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "bits": (2, 3, 4, 8),
    "checkpoint_format": _VERSIONS,
    "format": _VERSIONS,
    "is_marlin_format": (False,),
    "pack_dtype": ("int32",),
    "rotation": (),
    "adapter": ({},),
}


def describe(path: Path, settings: dict[str, Any]) -> WeightFormat:
    # `dynamic` has other settings for some modules.
    changes = msgspec.convert(settings.get("dynamic") or {}, dict[str, dict[str, Any] | None])
    layouts = []
    for change in ({}, *changes.values()):
        own = settings | (change or {})
        refuse_settings(path, own, _SUPPORTED)
        own["version"] = own.get("checkpoint_format") or own.get("format") or "gptq"
        layouts.append(msgspec.convert(own, _Gptq))
    layouts.sort(key=lambda layout: (layout.sym, not layout.desc_act))
    return WeightFormat(companions, tuple(dict.fromkeys(layouts)))


def companions(name: str) -> tuple[str, ...]:
    module = name.removesuffix(".weight")
    return f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"


def checking_zeros(codes: RowReader, zeros: RowReader, name: str) -> RowReader:
    """`codes`, for a symmetric matrix that stores zero points all the same."""

    def read(rows: Tensor) -> Tensor:
        # Libraries differ on which of the two to believe.
        if zeros(rows).any():
            raise LoadError(f"{name} has zero points, but config.json says that it is symmetric")
        return codes(rows)

    return read


@dataclass(frozen=True, slots=True)
class _Gptq:
    bits: int
    version: Literal["gptq", "gptq_v2"]
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> GroupedRows:
        bits, outputs, inputs = self.bits, math.prod(shape[:-1]), shape[-1]
        groups = group_count(self.group_size, inputs)
        codes_name, zeros_name, scales_name = companions(name)
        qweight = tensors.find(codes_name, (torch.int32,), words_for(inputs, bits), outputs)
        qzeros = tensors.find(zeros_name, (torch.int32,), groups, words_for(outputs, bits))
        scales = tensors.find(scales_name, FLOATS, groups, outputs)
        order = None
        if (order_name := f"{name.removesuffix('.weight')}.g_idx") in tensors or self.desc_act:
            order = read_order(tensors, order_name, self.group_size, inputs)

        def codes(rows: Tensor) -> Tensor:
            return unpack_rows(qweight.read().index_select(1, rows).T, bits, inputs)

        def zeros(rows: Tensor) -> Tensor:
            return centred(self._zeros(qzeros.read().T, rows), bits)

        return GroupedRows(
            integer_scheme(bits, self.group_size, inputs, scales.dtype, self.sym),
            checking_zeros(codes, zeros, zeros_name) if self.sym else codes,
            lambda rows: scales.read().T[rows],
            None if self.sym else zeros,
            order,
        )

    def _zeros(self, words: Tensor, rows: Tensor) -> Tensor:
        bits = self.bits
        if self.version == "gptq_v2":
            return unpack_columns(words, bits, rows * bits)
        # The first version stores each less 1. GPTQModel subtracts from whole words where it can,
        # so that a zero point of 0 borrows from its neighbour.
        if 32 % bits:
            return (unpack_columns(words, bits, rows * bits) + 1) % (1 << bits)
        return unpack_columns(words + 0xFFFFFFFF // ((1 << bits) - 1), bits, rows * bits)

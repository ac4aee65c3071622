"""AWQ. It has GPTQ's tensors, but every word holds eight neighbouring outputs, interleaved."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from headrace.model.files import refuse_settings
from headrace.model.formats.gptq import checking_zeros, companions
from headrace.model.formats.packing import unpack_columns, words_for
from headrace.model.formats.rows import GroupedRows, centred, group_count, integer_scheme
from headrace.model.formats.weight_format import FLOATS, FileTensor, FileTensors, WeightFormat

_BITS = 4
_GEMM = ("gemm", "GEMM")
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "bits": (_BITS,),
    "version": _GEMM,
    "format": _GEMM,
    "checkpoint_format": _GEMM,
    "pack_dtype": ("int32",),
    "rotation": (),
    "adapter": ({},),
}


def describe(path: Path, settings: dict[str, Any]) -> WeightFormat:
    refuse_settings(path, settings, _SUPPORTED)
    # Other back ends only choose a kernel, and this one packs in its own way.
    if settings.get("backend") == "llm-awq":
        refuse_settings(path, settings, {"backend": ()})
    return WeightFormat(companions, (msgspec.convert(settings, _Awq),))


@dataclass(frozen=True, slots=True)
class _Awq:
    group_size: int = 128
    zero_point: bool = True

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> GroupedRows:
        outputs, inputs = math.prod(shape[:-1]), shape[-1]
        groups, words = group_count(self.group_size, inputs), words_for(outputs, _BITS)
        codes_name, zeros_name, scales_name = companions(name)
        qweight = tensors.find(codes_name, (torch.int32,), inputs, words)
        qzeros = tensors.find(zeros_name, (torch.int32,), groups, words)
        scales = tensors.find(scales_name, FLOATS, groups, outputs)

        def codes(rows: Tensor) -> Tensor:
            return _unpacked(qweight, rows)

        def zeros(rows: Tensor) -> Tensor:
            return centred(_unpacked(qzeros, rows), _BITS)

        return GroupedRows(
            integer_scheme(_BITS, self.group_size, inputs, scales.dtype, not self.zero_point),
            codes if self.zero_point else checking_zeros(codes, zeros, zeros_name),
            lambda rows: scales.read().T[rows],
            zeros if self.zero_point else None,
        )


def _unpacked(words: FileTensor, rows: Tensor) -> Tensor:
    # A word has its even outputs first, and then its odd ones.
    places = rows // 8 * 8 + rows % 2 * 4 + rows % 8 // 2
    return unpack_columns(words.read().T, _BITS, places * _BITS)

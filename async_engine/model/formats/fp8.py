"""FP8: a float8_e4m3fn for each weight, with a scale for each block or for the whole matrix."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from headrace.model.files import refuse_settings
from headrace.model.formats.rows import GroupedRows, float_scheme, group_count, rows_of
from headrace.model.formats.weight_format import FLOATS, FileTensors, WeightFormat

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]

_SUPPORTED: dict[str, tuple[object, ...]] = {
    "fmt": ("e4m3",),
    "expert_dtype": ("fp8",),
    # GPTQModel writes this, and its scales divide.
    "weight_scale_semantics": (),
}


def describe(path: Path, settings: dict[str, Any]) -> WeightFormat:
    refuse_settings(path, settings, _SUPPORTED)
    block = msgspec.convert(settings, _Settings).weight_block_size
    layouts = [Fp8Blocks(*block) if block else Fp8Blocks(0, 0)]
    # Where the config is silent, AutoFP8 means one scale, and transformers means these blocks.
    if "weight_block_size" not in settings:
        layouts.append(Fp8Blocks(128, 128))
    return WeightFormat(_scale_names, tuple(layouts))


@dataclass(frozen=True, slots=True)
class _Settings:
    weight_block_size: tuple[Size, Size] | None = None


@dataclass(frozen=True, slots=True)
class Fp8Blocks:
    """So many outputs and inputs share a scale. 0 is all of them."""

    height: int
    width: int
    scale_suffix: str = "_scale_inv"
    """Of the name to ask for if there is neither."""

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> GroupedRows:
        *stack, outputs, inputs = shape
        codes = rows_of(tensors.find(name, (torch.float8_e4m3fn,), *shape), outputs)
        present = (each for each in _scale_names(name) if each in tensors)
        grid = group_count(self.height, outputs), group_count(self.width, inputs)
        scales = tensors.find(next(present, name + self.scale_suffix), FLOATS, *stack, *grid)
        return GroupedRows(
            float_scheme(self.width, inputs, scales.dtype),
            lambda rows: codes(rows).view(torch.uint8),
            rows_of(scales, outputs, self.height or outputs),
        )


def _scale_names(name: str) -> tuple[str, ...]:
    """Both multiply the codes, whatever the first one's name suggests."""
    return f"{name}_scale_inv", f"{name}_scale"

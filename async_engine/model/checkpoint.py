"""Tensors from safetensors files, checked against the shapes that the config implies."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import NotImplementedHere, read_json
from headrace.model.formats import read_format
from headrace.model.formats.weight_format import FLOATS
from headrace.model.quantized import Encoded
from headrace.model.safetensors_files import SafetensorsFiles, wrong_shape
from headrace.model.stored import Stored
from headrace.results import Progress

# These say how to round activations and KV, which the kernels decide for themselves.
_ACTIVATION_TENSORS = (
    "activation_scale",
    *(
        f".{what}_{kind}"
        for what in ("input", "output", "q", "k", "v", "kv", "prob")
        for kind in ("scale", "zero_point")
    ),
)
# AutoGPTQ gives every module a bias, and compressed-tensors once gave every module zero points.
_IDLE_IF_ZERO = (".bias", ".weight_zero_point")


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor may be read many times, for a few rows each."""

    def encoded(self, name: str, *shape: int) -> Encoded | None:
        """Asked of each matrix, perhaps twice, and cheap. With None, the matrix is `read`.

        `shape` ends in outputs and then inputs, also where the plain tensor is transposed.
        """

    def finish(self, unused: tuple[str, ...]) -> None:
        """Called once the model has read all that it needs. `unused` is `Model.unused`."""


def read_part(source: TensorSource, stored: Stored) -> Tensor:
    part = source.read(stored.name, *stored.shape)[stored.part]
    return part.mT if stored.transposed else part


class Checkpoint:
    def __init__(self, folder: Path, report: Callable[[Progress], None]) -> None:
        self._files = SafetensorsFiles(folder, report)
        self._format = read_format(folder / "config.json", read_json(folder / "config.json"))

    def __contains__(self, name: str) -> bool:
        return name in self._files or self._has_companions(name)

    def read(self, name: str, *shape: int) -> Tensor:
        files = self._files
        if (dtype := files.dtype(name)) is None:
            raise NotImplementedHere(files.lack(name))
        if dtype not in FLOATS:
            raise NotImplementedHere(f"{name} is {dtype}: use bfloat16, float16 or float32 weights")
        tensor = files.read(name)
        if tensor.shape != shape:
            raise wrong_shape(name, tensor, shape)
        return tensor

    def encoded(self, name: str, *shape: int) -> Encoded | None:
        # A config's list of the modules left alone is often incomplete, so the file decides.
        if self._format and (
            self._has_companions(name) or self._files.dtype(name) not in (None, *FLOATS)
        ):
            return self._format.encoded(self._files, name, shape)
        return None

    def finish(self, unused: tuple[str, ...]) -> None:
        for name in list(self._files.unread):
            if not (name.startswith(unused) or self._is_idle(name)):
                raise NotImplementedHere(
                    f"the weights hold {name}, which this architecture does not use"
                )
        self._files.finish()

    def _has_companions(self, name: str) -> bool:
        names = self._format.companions(name) if self._format else ()
        return any(each in self._files for each in names)

    def _is_idle(self, name: str) -> bool:
        if self._format and name.endswith(_IDLE_IF_ZERO):
            return not self._files.read(name).float().any()
        # Older checkpoints store the rotary frequencies, which follow from the config.
        return name.endswith((".inv_freq", *(_ACTIVATION_TENSORS if self._format else ())))


def holds_codes(folder: Path) -> bool:
    """Whether any weights are quantized, which the config.json of some tools leaves unsaid."""
    try:
        files = SafetensorsFiles(folder, lambda _: None)
    except LoadError:  # Whoever reads the weights says what is wrong with their files.
        return False
    dtypes = {files.dtype(name) for name in files.unread if name.endswith("weight")}
    return not dtypes <= {*FLOATS, torch.float64}

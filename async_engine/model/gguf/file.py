"""A model in one GGUF file or split over several: its settings, and its tensors' bytes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.checks import checked
from headrace.errors import InvalidRequest, LoadError
from headrace.model.gguf.blocks import decode, is_readable
from headrace.model.gguf.header import DOWNLOAD_AGAIN, GgufTensor, read_header
from headrace.model.gguf.paths import split_names


class GgufFile:
    def __init__(self, path: Path) -> None:
        """`path` may be any file of a split model."""
        self.path, *others = paths = [path.with_name(name) for name in split_names(path.name)]
        self.metadata, self.tensors = read_header(self.path)
        if (count := self.get("split.count", int, 0) or 1) != len(paths):
            raise LoadError(
                f"{self.path} is one of {count} files: keep them in one folder, "
                f"with names that end as in -00001-of-{count:05}.gguf"
            )
        for other in others:
            self.tensors |= read_header(other)[1]
        for kind, name in {tensor.type: name for name, tensor in self.tensors.items()}.items():
            if not is_readable(kind):
                raise LoadError(f"{self.path}: {name} is {kind.name}, which headrace cannot read")
        if (count := self.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            raise LoadError(
                f"{self.path} and its other files have {len(self.tensors)} tensors and not "
                f"{count}: download them all again"
            )
        self.architecture: str = self.get("general.architecture", str)

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """A setting of the annotated type `kind`. With no default, the file must have it."""
        if key not in self.metadata:
            if default is ...:
                raise LoadError(f"{self.path} lacks the setting {key}")
            return default
        try:
            return checked(key, self.metadata[key], kind)
        except InvalidRequest as error:
            raise LoadError(f"{self.path}: {error}") from None

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise LoadError(f"{self.path} lacks the tensor {name}")
        return self.tensors[name]


def read_rows(tensor: GgufTensor, first: int, count: int) -> NDArray[np.uint8]:
    """[row, byte]. They are copied and not mapped, so no page of the file stays in the process."""
    rows = np.empty((count, tensor.row_bytes), np.uint8)
    try:
        with open(tensor.path, "rb") as file:
            file.seek(tensor.start + first * tensor.row_bytes)
            size = file.readinto(rows.data)
    except OSError as error:
        raise LoadError(f"cannot read {tensor.path}: {error.strerror}") from error
    if size < rows.size:
        raise LoadError(f"{tensor.path} was cut off while it was loading: {DOWNLOAD_AGAIN}")
    return rows


def read_floats(tensor: GgufTensor) -> Tensor:
    """All of a small tensor, flat and in float32."""
    rows = decode(read_rows(tensor, 0, math.prod(tensor.shape[:-1])), tensor.type)
    return (rows.float() if isinstance(rows, Tensor) else rows.values()).flatten()

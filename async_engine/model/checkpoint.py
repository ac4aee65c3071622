"""Tensors from safetensors files, checked against the shapes that the config implies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import NotImplementedHere, read_json
from headrace.model.quantized import Encoded
from headrace.model.stored import Stored
from headrace.results import Progress

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Files are mapped afresh about so many times, so that their pages do not pile up in this process.
# Once for each tensor would be slow, since that parses a header with thousands of experts in it.
_MAPPINGS = 128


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
        paths = _weight_files(folder)
        self._folder = folder
        self._report = report
        # A multimodal checkpoint has its text model's names with this before or within them.
        self._places = {
            name.replace("language_model.", "", 1): (path, name)
            for path in paths
            for name in _open(path).offset_keys()
        }
        self._unread = dict.fromkeys(self._places)
        self._total = sum(path.stat().st_size for path in paths)
        self._done = 0
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise NotImplementedHere(
                f"the weights in {self._folder} lack {name}, which config.json implies"
            )
        tensor = self._tensor(*self._places[name])
        if tensor.dtype not in _DTYPES:
            raise NotImplementedHere(
                f"{name} is {tensor.dtype}: use bfloat16, float16 or float32 weights"
            )
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {tuple(tensor.shape)} but config.json says {shape}")
        if name in self._unread:
            del self._unread[name]
            self._done += tensor.nbytes
            self._report(Progress("load", self._done, self._total))
        return tensor

    def encoded(self, name: str, *shape: int) -> Encoded | None:
        return None

    def finish(self, unused: tuple[str, ...]) -> None:
        self._mapped.clear()
        for name in self._unread:
            # Older checkpoints store the rotary frequencies, which follow from the config.
            if not (name.startswith(unused) or name.endswith(".inv_freq")):
                raise NotImplementedHere(
                    f"the weights hold {name}, which this architecture does not use"
                )
        self._report(Progress("load", self._total, self._total))

    def _tensor(self, path: Path, name: str) -> Tensor:
        if path not in self._mapped:
            self._mapped[path] = _open(path)
        tensor: Tensor = self._mapped[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > self._total // _MAPPINGS:
            self._mapped, self._mapped_bytes = {}, 0
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if (index := folder / "model.safetensors.index.json").exists():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise LoadError(f"{index} has no weight_map: download it again")
        return sorted({folder / str(shard) for shard in shards.values()})
    raise LoadError(f"{folder} has no model.safetensors: only safetensors weights are read")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        advice = "download it again, with `git lfs pull` if this is a clone"
        raise LoadError(f"{path} is missing or cut off ({error}): {advice}") from error

"""The safetensors files of a folder, mapped a little at a time."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import read_json
from headrace.model.formats.weight_format import FileTensor
from headrace.results import Progress

# Files are mapped afresh about so many times, so that their pages do not pile up in this process.
# Once for each tensor would be slow, since that parses a header with thousands of experts in it.
_MAPPINGS = 128


class SafetensorsFiles:
    """Maps the tensors by their text model's names, and reports each one's first reading."""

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
        self.unread = dict.fromkeys(self._places)
        self._total = sum(path.stat().st_size for path in paths)
        self._done = 0
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def dtype(self, name: str) -> torch.dtype | None:
        return self._untouched(name).dtype if name in self else None

    def find(self, name: str, dtypes: Collection[torch.dtype], *shape: int) -> FileTensor:
        if name not in self:
            raise LoadError(self.lack(name))
        tensor = self._untouched(name)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise LoadError(f"{name} is {tensor.dtype} but config.json implies {expected}")
        # Writers differ on whether a lone scale, or a column of them, has dimensions of size 1.
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
            raise wrong_shape(name, tensor, shape)
        return FileTensor(tensor.dtype, lambda: self.read(name).view(shape))

    def lack(self, name: str) -> str:
        return f"the weights in {self._folder} lack {name}, which config.json implies"

    def read(self, name: str) -> Tensor:
        tensor = self._untouched(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > self._total // _MAPPINGS:
            self._mapped, self._mapped_bytes = {}, 0
        if name in self.unread:
            del self.unread[name]
            self._done += tensor.nbytes
            self._report(Progress("load", self._done, self._total))
        return tensor

    def finish(self) -> None:
        self._mapped.clear()
        self._report(Progress("load", self._total, self._total))

    def _untouched(self, name: str) -> Tensor:
        """Its type and shape cost no pages."""
        path, stored_name = self._places[name]
        if path not in self._mapped:
            self._mapped[path] = _open(path)
        try:
            tensor: Tensor = self._mapped[path].get_tensor(stored_name)
        except SafetensorError as error:  # The format has types that torch lacks.
            raise LoadError(f"{name} in {path} cannot be read: {error}") from error
        return tensor


def wrong_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> LoadError:
    return LoadError(f"{name} has shape {tuple(tensor.shape)} but config.json says {shape}")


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

"""Tensors from safetensors files, checked against the shapes that the config implies."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.files import NotImplementedHere, read_json
from headrace.model.formats import read_format
from headrace.model.formats.weight_format import FLOATS, FileTensor
from headrace.model.quantized import Encoded
from headrace.model.stored import Stored
from headrace.results import Progress

# Files are mapped afresh about so many times, so that their pages do not pile up in this process.
# Once for each tensor would be slow, since that parses a header with thousands of experts in it.
_MAPPINGS = 128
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
        self._files = _Files(folder, report)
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
            raise _wrong_shape(name, tensor, shape)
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


class _Files:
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
            raise _wrong_shape(name, tensor, shape)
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


def holds_codes(folder: Path) -> bool:
    """Whether any weights are quantized, which the config.json of some tools leaves unsaid."""
    try:
        files = _Files(folder, lambda _: None)
    except LoadError:  # Whoever reads the weights says what is wrong with their files.
        return False
    dtypes = {files.dtype(name) for name in files.unread if name.endswith("weight")}
    return not dtypes <= {*FLOATS, torch.float64}


def _wrong_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> LoadError:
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

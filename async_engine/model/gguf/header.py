"""Parses the header of one GGUF file, and believes no size before it has checked it."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from headrace.errors import LoadError
from headrace.model.gguf.paths import MAGIC

DOWNLOAD_AGAIN = "download it again, with `git lfs pull` if this is a clone"

# In a file of many gigabytes, a wrong count could fit and still take minutes to follow.
# Gemma 4, whose vocabulary is the largest, has 16 MB of header and 1.3 million array items.
_MOST_BYTES = 1 << 27
_MOST_ITEMS = 1 << 22
_MOST_ENTRIES = 1 << 16
_MOST_DIMENSIONS = 4

_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "
}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    path: Path
    start: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    gap: int = 0
    """Bytes between the matrices of a stack, if it is a part of a fused one."""

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The metadata, and tensors that all lie within the file."""
    try:
        with path.open("rb") as file:
            if (magic := file.read(len(MAGIC))) != MAGIC:
                raise LoadError(
                    f"{path} is not a GGUF file, as it begins with {magic!r}: {DOWNLOAD_AGAIN}"
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._at = len(MAGIC)
        self._end = min(len(data), _MOST_BYTES)
        self._items_left = _MOST_ITEMS

    def header(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        if (version := self._number(_UINT32)) not in (2, 3):
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise LoadError(f"{self._path} is {kind}: use a little-endian file of version 2 or 3")
        tensor_count = self._count("tensors", _MOST_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("settings", _MOST_ENTRIES)):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        listed: dict[str, tuple[int, GGMLQuantizationType, tuple[int, ...]]] = {}
        for _ in range(tensor_count):
            name = self._new_name(listed)
            listed[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("general.alignment is not a positive number")
        first = self._at + -self._at % alignment
        tensors = {
            name: GgufTensor(self._path, first + offset, kind, shape)
            for name, (offset, kind, shape) in listed.items()
        }
        self._check_places(tensors)
        return metadata, tensors

    def _tensor(self, name: str) -> tuple[int, GGMLQuantizationType, tuple[int, ...]]:
        if not 0 < (dimensions := self._number(_UINT32)) <= _MOST_DIMENSIONS:
            raise self._damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(self._number(_UINT64) for _ in range(dimensions))[::-1]
        if (kind := self._number(_UINT32)) not in GGML_QUANT_SIZES:
            raise LoadError(
                f"{self._path}: {name} has type {kind}, which the gguf package does not know: "
                "upgrade that, or use another quantization"
            )
        kind = GGMLQuantizationType(kind)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{name} has shape {shape}, which {kind.name} cannot hold")
        return self._number(_UINT64), kind, shape

    def _check_places(self, tensors: dict[str, GgufTensor]) -> None:
        end, size = 0, len(self._data)
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
            if tensor.start < end:
                raise self._damaged(f"{name} overlaps the tensor before it")
            if (end := tensor.start + tensor.size_in_bytes) > size:
                raise LoadError(
                    f"{self._path} is cut off: it has {size:,} bytes, but {name} ends at "
                    f"{end:,}: {DOWNLOAD_AGAIN}"
                )

    def _value(self, key: str) -> Any:
        if (kind := self._number(_UINT32)) == _STRING:
            return self._strings(1)[0]
        if kind == _FLOAT32:
            # The shortest decimal that rounds to it, which is what the config held.
            return float(str(np.float32(self._number(kind))))
        if kind in _NUMBERS:
            return self._number(kind)
        if kind != _ARRAY:
            raise self._damaged(f"{key} has the unknown type {kind}")
        kind, count = self._number(_UINT32), self._count(f"items in {key}", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise self._damaged(f"{key} is an array of type {kind}")
        number = _NUMBERS[kind]
        return np.frombuffer(self._take(count * number.size), number.format).tolist()

    def _new_name(self, taken: dict[str, Any]) -> str:
        # Errors quote names, and must stay one short line.
        name = self._take(self._count("bytes in a name", 256)).decode("utf-8", "replace")
        if not name.isprintable():
            raise self._damaged(f"{name[:40]!r} is not a name")
        if name in taken:
            raise self._damaged(f"it lists {name!r} twice")
        return name

    def _strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls none of the other methods.
        data, at, end, length_at = self._data, self._at, self._end, _NUMBERS[_UINT64].unpack_from
        strings = []
        for _ in range(count):
            if (start := at + 8) > end:
                raise self._past_the_end(start)
            if (at := start + length_at(data, at)[0]) > end:
                raise self._past_the_end(at)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _count(self, things: str, most: int) -> int:
        count: int = self._number(_UINT64)
        if count > most:
            raise self._damaged(f"it claims {count:,} {things}")
        return count

    def _number(self, kind: int) -> Any:
        return _NUMBERS[kind].unpack(self._take(_NUMBERS[kind].size))[0]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            raise self._past_the_end(self._at)
        return self._data[start : self._at]

    def _past_the_end(self, end: int) -> LoadError:
        if end > _MOST_BYTES:
            return self._damaged(f"it claims a header of {end:,} bytes")
        return LoadError(
            f"{self._path} is cut off within its header, at {self._end:,} bytes: {DOWNLOAD_AGAIN}"
        )

    def _damaged(self, reason: str) -> LoadError:
        return LoadError(f"{self._path} is damaged: {reason}: {DOWNLOAD_AGAIN}")

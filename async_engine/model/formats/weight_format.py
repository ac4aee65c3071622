"""What a format tells a checkpoint, and what it may ask of one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.quantized import Encoded

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class FileTensor(NamedTuple):
    dtype: torch.dtype
    read: Callable[[], Tensor]
    """Call it for each use. A tensor that is kept holds on to the pages of its whole file."""


class FileTensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def dtype(self, name: str) -> torch.dtype | None:
        """None if there is no such tensor."""

    def find(self, name: str, dtypes: Collection[torch.dtype], *shape: int) -> FileTensor:
        """Refuses a tensor that is missing or does not fit, and reads none of its data."""


class Layout(Protocol):
    """One way to store a matrix, with its bits and its groups."""

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> Encoded: ...


@dataclass(frozen=True, slots=True)
class WeightFormat:
    companions: Callable[[str], tuple[str, ...]]
    """The names of the tensors that stand for a matrix, or beside it, if it is quantized."""
    layouts: tuple[Layout, ...]
    """Those that the config names. The first that fits is taken, so the most general leads."""

    def encoded(self, tensors: FileTensors, name: str, shape: tuple[int, ...]) -> Encoded:
        # A config assigns layouts by patterns over the module names of the library that wrote it,
        # which need not be the file's names. The tensors' own types and shapes say as much.
        misfits: list[str] = []
        for layout in self.layouts:
            try:
                return layout.encoded(tensors, name, shape)
            except LoadError as error:
                misfits.append(str(error))
        reasons = list(dict.fromkeys(misfits)) or [f"{name} is quantized, unlike in config.json"]
        raise LoadError("; or else ".join(reasons[:3]))

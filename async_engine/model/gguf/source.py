"""A GGUF file's tensors, under the names and in the shapes that its checkpoint had."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.errors import LoadError
from headrace.model.description import Model
from headrace.model.gguf.blocks import FLOATS, decode, scheme_of
from headrace.model.gguf.changes import ConverterChanges
from headrace.model.gguf.file import GgufFile, read_floats, read_rows
from headrace.model.gguf.fused import unfused
from headrace.model.gguf.header import GgufTensor
from headrace.model.gguf.names import stored_names, without_expert
from headrace.model.quantized import Quantized, Scheme
from headrace.model.stored import Matrix, Vector
from headrace.results import Progress


def warn_of_widening(file: GgufFile) -> None:
    kinds = {tensor.type for tensor in file.tensors.values()}
    if wide := {kind for kind in kinds if kind not in FLOATS and not scheme_of(kind)}:
        tensors = [tensor for tensor in file.tensors.values() if tensor.type in wide]
        before = sum(tensor.size_in_bytes for tensor in tensors)
        after = sum(math.prod(tensor.shape) for tensor in tensors) * torch.bfloat16.itemsize
        logging.getLogger("headrace").warning(
            f"weights of type {', '.join(sorted(kind.name for kind in wide))} are widened, from "
            f"{before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB in bfloat16: "
            "a Q4_K_M or IQ4_XS file would stay as small as it is"
        )


@dataclass(frozen=True, slots=True)
class _Rows:
    tensor: GgufTensor
    row_places: Tensor | None
    column_places: Tensor | None
    count_bytes: Callable[[int], None]

    @property
    def scheme(self) -> Scheme | None:
        return scheme_of(self.tensor.type)

    @property
    def order(self) -> Tensor | None:
        places = self.column_places
        return places.argsort() if self.scheme and places is not None else None

    def rows(self, picked: range) -> Quantized | Tensor:
        if self.row_places is None and picked.step == 1:
            stored = read_rows(self.tensor, picked.start, len(picked))
        else:
            places = torch.arange(picked.start, picked.stop, picked.step)
            places = places if self.row_places is None else self.row_places[places]
            first, last = map(int, places.aminmax())
            stored = read_rows(self.tensor, first, last + 1 - first)[places.numpy() - first]
        self.count_bytes(stored.size)
        rows = decode(stored, self.tensor.type)
        if isinstance(rows, Tensor) and self.column_places is not None:
            return rows[:, self.column_places]
        return rows


class GgufTensors:
    def __init__(
        self,
        file: GgufFile,
        config: dict[str, Any],
        model: Model,
        report: Callable[[Progress], None],
    ) -> None:
        """`model` is the description of `config`. A file that does not fit it is refused now."""
        self._path, self._report = file.path, report
        self._tensors = unfused(file)
        self._names = stored_names(file.architecture, len(model.layers))
        self._changes = ConverterChanges(file.architecture, config)
        self._experts = max(matrix.experts for matrix in model.parts(Matrix))
        self._done, self._total = 0, sum(each.size_in_bytes for each in self._tensors.values())
        self._latest: dict[str, Tensor] = {}
        self._check(model, config["mtp_num_hidden_layers"])

    def __contains__(self, name: str) -> bool:
        return self._names.get(without_expert(name)[0]) in self._tensors

    def read(self, name: str, *shape: int) -> Tensor:
        # The biases of experts are asked for once for each expert.
        if name not in self._latest:
            parts = [self._whole(*part) for part in self._vector_parts(name, shape)]
            values = torch.stack(parts, -1).view(shape)
            if (places := self._changes.row_places(name, shape[0])) is not None:
                values = values[places]
            self._latest = {name: self._changes.original_values(name, values)}
        return self._latest[name]

    def encoded(self, name: str, *shape: int) -> _Rows:
        """Of plain floats too, so that only the rows that are asked for are read."""
        name, expert = without_expert(name)
        if expert is None:
            tensor = self._tensor(self._names[name], shape)
        else:
            stack = self._tensor(self._names[name], (self._experts, *shape))
            stride = stack.size_in_bytes // self._experts + stack.gap
            tensor = replace(stack, start=stack.start + expert * stride, shape=shape)
        places = self._changes.row_places(name, shape[0]), self._changes.column_places(name)
        return _Rows(tensor, *places, self._count_bytes)

    def finish(self, unused: tuple[str, ...]) -> None:
        self._report(Progress("load", self._total, self._total))

    def _check(self, model: Model, draft_layers: int) -> None:
        """Before any memory is set aside for sizes that only the settings claim."""
        vectors = [part for vector in model.parts(Vector) for part in vector.parts]
        needed = []
        for matrix in model.parts(Matrix):
            if matrix is model.head and model.tied:
                continue
            vectors += matrix.bias
            is_named = without_expert(matrix.parts[0].name)[0] in self._names
            parts = matrix.parts if is_named else matrix.other_parts
            # The first expert's parts stand for their stacks.
            for part in parts[: len(parts) // matrix.experts]:
                name, expert = without_expert(part.name)
                stack = () if expert is None else (matrix.experts,)
                needed.append((self._names[name], (*stack, *part.shape)))
        needed += [each for part in vectors for each in self._vector_parts(part.name, part.shape)]
        for stored, shape in needed:
            self._tensor(stored, shape)
        known = {stored for stored, _ in needed}
        known |= {stored for name, stored in self._names.items() if name.startswith(model.unused)}
        # The config has taken these.
        known |= {f"rope_{kind}.weight" for kind in ("freqs", "factors_short", "factors_long")}
        spare = tuple(f"blk.{len(model.layers) + index}." for index in range(draft_layers))
        for stored in self._tensors:
            if stored not in known and not stored.startswith(spare):
                raise LoadError(f"{self._path} holds {stored}, which its architecture does not use")

    def _vector_parts(self, name: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
        """The stored tensors whose values alternate in this one, with their shapes."""
        stored = self._names[name]
        if not name.endswith("gate_up_proj_bias"):
            return [(stored, shape)]
        half = (shape[0], shape[1] // 2)
        return [(stored, half), (stored.replace("gate", "up"), half)]

    def _whole(self, stored: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensor(stored, shape)
        self._count_bytes(tensor.size_in_bytes)
        return read_floats(tensor)

    def _tensor(self, stored: str, shape: tuple[int, ...]) -> GgufTensor:
        if not (tensor := self._tensors.get(stored)):
            raise LoadError(f"{self._path} lacks the tensor {stored}, which its settings imply")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise LoadError(
                f"{self._path}: {stored} has shape {tensor.shape} but the settings say {shape}"
            )
        return tensor

    def _count_bytes(self, size: int) -> None:
        # A few rows are read twice, to see whether the head is the embedding.
        self._done = min(self._done + size, self._total)
        self._report(Progress("load", self._done, self._total))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The converter drops dimensions of size 1."""
    return (*(size for size in shape[:-1] if size > 1), shape[-1])

"""Made-up weights of the right shapes, for measuring speed without a checkpoint."""

import math

import torch
from torch import Tensor

# Rows are overlapping windows on one short vector: billions of draws would take minutes.
_ROW_SHIFT = 7


class RandomWeights:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        # A tensor is read once for each of its slabs.
        self._drawn: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0)
        if name not in self._drawn:
            rows, columns = math.prod(shape[:-1]), shape[-1]
            noise = torch.randn(rows * _ROW_SHIFT + columns, generator=self._generator)
            noise = noise.mul(columns**-0.5).bfloat16()
            self._drawn[name] = noise.as_strided((rows, columns), (_ROW_SHIFT, 1)).view(shape)
        return self._drawn[name]

    def encoded(self, name: str, *shape: int) -> None:
        return None

    def finish(self, unused: tuple[str, ...]) -> None:
        self._drawn.clear()

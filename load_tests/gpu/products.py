"""Random weights in a scheme, and one matrix's product with those or with plain ones."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.packing import CudaPlacer
from headrace.backends.cuda.products import Products
from headrace.load_tests.gpu.layers import Work
from headrace.model.pieces import Piece, Slab
from headrace.model.quantized import INT8, Encoded, Factors, Level, Quantized, Scheme
from headrace.model.random_weights import RandomWeights
from headrace.model.stored import Matrix

# A matrix repeats so many rows, since billions of draws would take minutes. It is a prime.
_DRAWN_ROWS = 2039
_STEPS = 64
_STEPPED = Level(torch.float16, 256, 32)
SCHEMES = {
    "Q4_K": Scheme(4, _STEPPED, _STEPPED),
    "Q6_K": Scheme(6, Level(torch.float16, 256, 16), zero=32),
    "int8": INT8,
}


@dataclass(frozen=True, slots=True)
class ProductSizes:
    matrix: tuple[int, int] = (4096, 14_336)
    """Outputs and inputs: those of the 8B model's last product in a layer."""
    batches: tuple[int, ...] = (1, 16, 64, 128, 256, 4096)


def product_work(gpu: Gpu, sizes: ProductSizes, rows: int, scheme: Scheme | None) -> Work:
    (outputs, inputs), dtype = sizes.matrix, torch.bfloat16
    piece = Piece(Matrix(outputs, inputs, ()), 0, outputs, scheme)
    weights: Tensor | Quantized
    if scheme:
        weights = _RepeatedRows(scheme, inputs).rows(range(outputs)).map(lambda t: t[None])
    else:
        weights = torch.randn(1, outputs, inputs, device=gpu.device)
    placed = (CudaPlacer(dtype, gpu.device).piece(piece, [Slab(0, 0, weights)], None),)
    products = Products([(piece.matrix, placed)], dtype, gpu.device, gpu.processors)
    x = torch.randn(rows, inputs, dtype=dtype, device=gpu.device)
    return Work(
        partial(products.multiply, x, placed, x.new_empty(rows, outputs)),
        piece.size_in_bytes(dtype.itemsize),
    )


class RandomCodes(RandomWeights):
    """Every matrix is in one scheme, as in a quantized file."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self._scheme = scheme
        self._by_inputs: dict[int, _RepeatedRows] = {}

    def encoded(self, name: str, *shape: int) -> Encoded:  # type: ignore[override]
        if (inputs := shape[-1]) not in self._by_inputs:
            self._by_inputs[inputs] = _RepeatedRows(self._scheme, inputs)
        return self._by_inputs[inputs]


class _RepeatedRows:
    order = None

    def __init__(self, scheme: Scheme, inputs: int) -> None:
        self.scheme, self._drawn = scheme, _quantized(scheme, _DRAWN_ROWS, inputs)

    def rows(self, picked: range) -> Quantized:
        indexes = torch.arange(picked.start, picked.stop, picked.step) % _DRAWN_ROWS
        return self._drawn.map(lambda numbers: numbers.index_select(0, indexes))


def _quantized(scheme: Scheme, rows: int, inputs: int) -> Quantized:
    """The weights are small enough to keep a whole model's activations finite."""

    def factors(level: Level) -> Factors:
        def count(width: int) -> tuple[int, int]:
            return rows, -(-inputs // (width or inputs))

        steps = torch.randint(_STEPS, count(level.group), dtype=torch.int8) if level.group else None
        size = inputs**-0.5 / 2 ** (scheme.bits - 1) / (_STEPS / 2 if level.group else 1)
        return Factors((torch.randn(count(level.block)) * size).to(level.dtype), steps)

    codes = torch.randint(2**scheme.bits, (rows, inputs), dtype=torch.uint8)
    return Quantized(scheme, codes, tuple(map(factors, scheme.levels)))

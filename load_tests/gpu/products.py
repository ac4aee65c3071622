"""One matrix's product with random weights, packed in a scheme or plain in bfloat16."""

from dataclasses import dataclass
from functools import partial

import torch

from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.packing import CudaPlacer
from headrace.backends.cuda.products import Products
from headrace.load_tests.gpu.layers import Work
from headrace.model.pieces import Piece, Slab
from headrace.model.quantized import INT8, Factors, Level, Quantized, Scheme
from headrace.model.stored import Matrix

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
    shape = 1, outputs, inputs
    weights = _quantized(scheme, shape) if scheme else torch.randn(shape, device=gpu.device)
    placed = (CudaPlacer(dtype, gpu.device).piece(piece, [Slab(0, 0, weights)], None),)
    products = Products([(piece.matrix, placed)], dtype, gpu.device, gpu.processors)
    x = torch.randn(rows, inputs, dtype=dtype, device=gpu.device)
    return Work(
        partial(products.multiply, x, placed, x.new_empty(rows, outputs)),
        piece.size_in_bytes(dtype.itemsize),
    )


def _quantized(scheme: Scheme, shape: tuple[int, int, int]) -> Quantized:
    def factors(level: Level) -> Factors:
        def count(width: int) -> tuple[int, ...]:
            return *shape[:2], -(-shape[2] // (width or shape[2]))

        steps = torch.randint(64, count(level.group), dtype=torch.int8) if level.group else None
        return Factors((torch.randn(count(level.block)) / 1000).to(level.dtype), steps)

    codes = torch.randint(2**scheme.bits, shape, dtype=torch.uint8)
    return Quantized(scheme, codes, tuple(map(factors, scheme.levels)))

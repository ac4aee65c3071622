"""Random quantized weights, in the scheme of every format that is read."""

import random
from typing import NamedTuple

import torch

from headrace.model.quantized import INT8, Factors, Level, Quantized, Scheme
from tests.support.devices import RandomTensors

_HALVES = Level(torch.float16, 32)
_STEPPED = Level(torch.float16, 256, 32)
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

SCHEMES = {
    "int8": INT8,
    "q8_0": Scheme(8, _HALVES, zero=128),
    "q4_0": Scheme(4, _HALVES, zero=8),
    "q4_1": Scheme(4, _HALVES, _HALVES),
    "q5_0": Scheme(5, _HALVES, zero=16),
    "q4_k": Scheme(4, _STEPPED, _STEPPED),
    "q5_k": Scheme(5, _STEPPED, _STEPPED),
    "q6_k": Scheme(6, Level(torch.float16, 256, 16), zero=32),
    "iq4_xs": Scheme(4, _STEPPED, table=_UNEVEN),
    "mxfp4": Scheme(4, Level(torch.bfloat16, 32), table=_FLOAT4),
    "awq": Scheme(4, Level(torch.float16, 128), Level(torch.float16, 128, 128)),
    "fp8": Scheme(8, Level(torch.float32, 128), is_float=True),
    "fp8_rows": Scheme(8, Level(torch.bfloat16, 0), is_float=True),
}


def random_quantized(scheme, rows, inputs, seed=0):
    """Every code occurs, and the weights are of about the size that keeps activations near 1."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**scheme.bits, (rows, inputs), generator=generator, dtype=torch.uint8)
    if scheme.is_float:
        codes[codes & 0x7F == 0x7F] = 0  # These two are not numbers.
    sizes = [
        value**2 for value in scheme.table or range(-scheme.zero, 2**scheme.bits - scheme.zero)
    ]
    typical = 100 if scheme.is_float else (sum(sizes) / len(sizes)) ** 0.5

    def factors(level, size):
        def count(width):
            return rows, -(-inputs // (width or inputs))

        blocks = torch.randn(count(level.block), generator=generator) * size * inputs**-0.5
        if not level.group:
            return Factors(blocks.to(level.dtype))
        steps = torch.randint(-128, 128, count(level.group), generator=generator, dtype=torch.int8)
        return Factors((blocks / 74).to(level.dtype), steps)

    return Quantized(scheme, codes, tuple(map(factors, scheme.levels, (1 / typical, 0.5))))


class Held(NamedTuple):
    whole: Quantized
    order: torch.Tensor | None

    @property
    def scheme(self):
        return self.whole.scheme

    def rows(self, picked):
        return self.whole.map(lambda numbers: numbers[list(picked)])


class QuantizedTensors(RandomTensors):
    """A source whose matrices each have one of the schemes, picked by name. None is plain."""

    def __init__(self, *schemes, reordered=False):
        self._schemes, self._reordered = schemes, reordered
        self._held = {}

    def encoded(self, name, *shape):
        if name not in self._held:
            rng = random.Random(name)
            *stack, inputs = shape
            order = torch.tensor(rng.sample(range(inputs), inputs)) if self._reordered else None
            scheme, rows = self.scheme_of(name), torch.Size(stack).numel()
            whole = scheme and random_quantized(scheme, rows, inputs, rng.getrandbits(32))
            self._held[name] = whole and Held(whole, order)
        return self._held[name]

    def scheme_of(self, name):
        # As in real files, routers are plain and a layer's experts are all alike.
        if "router" in name or name.endswith("gate.weight"):
            return None
        layer, _, rest = name.partition(".experts.")
        return random.Random(layer + rest.lstrip("0123456789")).choice(self._schemes)

"""The one form that every quantized format is read into: weight = scale * value + offset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Level(NamedTuple):
    """How a row's scales, or its offsets, are stored: a factor, perhaps times a small integer."""

    dtype: torch.dtype
    """Of the factors: float16, bfloat16 or float32."""
    block: int
    """So many inputs share a factor, and a row's last block may be short. 0 is the whole row."""
    group: int = 0
    """So many inputs share an int8 step, which multiplies the factor. 0 is no steps."""

    def bytes_in_a_row(self, inputs: int) -> int:
        steps = -(-inputs // self.group) if self.group else 0
        return -(-inputs // (self.block or inputs)) * self.dtype.itemsize + steps


@dataclass(frozen=True, slots=True)
class Scheme:
    """What a matrix's codes mean. A code's value is `code - zero`, unless a later field is set."""

    bits: int
    """4, 5, 6 or 8."""
    scale: Level
    offset: Level | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
    """The int8 values of the sixteen 4-bit codes."""
    is_float: bool = False
    """A code is a float8_e4m3fn. These have no offsets."""

    def __post_init__(self) -> None:
        for level in self.levels:
            if level.block % self.unit or level.group % self.unit:
                raise ValueError(f"groups of {level.group or level.block} are not whole units")

    @property
    def unit(self) -> int:
        """Blocks and groups are multiples of so many inputs."""
        return 16 if self.bits == 6 else 32

    @property
    def levels(self) -> tuple[Level, ...]:
        return (self.scale, self.offset) if self.offset else (self.scale,)

    def bytes_in_a_row(self, inputs: int) -> int:
        codes = -(-inputs // self.unit) * self.unit * self.bits // 8
        return codes + sum(level.bytes_in_a_row(inputs) for level in self.levels)


INT8 = Scheme(8, Level(torch.float32, 0), zero=128)
"""What the option `quantization` makes of plain weights."""

_FP4 = (0, 1, 2, 3, 4, 6, 8, 12)
MXFP4 = Scheme(4, Level(torch.bfloat16, 32), table=(*_FP4, *(-each for each in _FP4)))
"""The values of a 4-bit float are doubled, which makes them integers."""
MXFP4_SCALES = torch.tensor([2.0 ** (each - 128) for each in range(256)], dtype=torch.bfloat16)
"""By a block's exponent, and halved to match the values."""


class Factors(NamedTuple):
    """The numbers of one `Level`."""

    blocks: Tensor
    """[..., row, block] in the level's dtype."""
    steps: Tensor | None = None
    """[..., row, group] in int8."""

    def for_each_input(self, level: Level, inputs: int) -> Tensor:
        def spread(numbers: Tensor, width: int) -> Tensor:
            return numbers.float().repeat_interleave(width or inputs, -1)[..., :inputs]

        factors = spread(self.blocks, level.block)
        return factors if self.steps is None else factors * spread(self.steps, level.group)


@dataclass(frozen=True, slots=True)
class Quantized:
    """Some rows of a matrix, with a byte for each code. Back ends pack them tighter."""

    scheme: Scheme
    codes: Tensor
    """[..., row, input] in uint8."""
    levels: tuple[Factors, ...]
    """The scales, and then any offsets."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """`change` picks or arranges rows, and leaves the last dimension alone."""
        return combined([self], lambda tensors: change(tensors[0]))

    def values(self, order: Tensor | None = None) -> Tensor:
        """The weights in float32. `order` is `Encoded.order`, which this undoes."""
        scheme, inputs = self.scheme, self.codes.shape[-1]
        if scheme.is_float:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif scheme.table:
            values = self.codes.new_tensor(scheme.table, dtype=torch.float32)[self.codes.int()]
        else:
            values = self.codes.float() - scheme.zero
        values *= self.levels[0].for_each_input(scheme.scale, inputs)
        if scheme.offset:
            values += self.levels[1].for_each_input(scheme.offset, inputs)
        return values if order is None else values[..., order.argsort()]


class Encoded(Protocol):
    """A matrix, or a stack of them, that a file does not hold as plain floats."""

    @property
    def scheme(self) -> Scheme | None:
        """None if it has to be widened, and `rows` then gives floats."""

    @property
    def order(self) -> Tensor | None:
        """The input that each column of codes multiplies, if that is not its own."""

    def rows(self, picked: range) -> Quantized | Tensor:
        """[row, input]. A row is an output's weights, and rows are counted through the stack."""


def combined(parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """`combine` joins rows. It gets the parts' codes, and then each kind of their factors."""

    def level(factors: Sequence[Factors]) -> Factors:
        steps = [each.steps for each in factors if each.steps is not None]
        blocks = combine([each.blocks for each in factors])
        return Factors(blocks, combine(steps) if steps else None)

    levels = map(level, zip(*(part.levels for part in parts), strict=True))
    return Quantized(parts[0].scheme, combine([part.codes for part in parts]), tuple(levels))


def to_int8(weights: Tensor) -> Quantized:
    scales = weights.abs().amax(-1, keepdim=True).float() / 127
    divisors = scales.clamp(min=torch.finfo(torch.float32).tiny)
    codes = weights.div(divisors).round_().add_(INT8.zero).to(torch.uint8)
    return Quantized(INT8, codes, (Factors(scales),))

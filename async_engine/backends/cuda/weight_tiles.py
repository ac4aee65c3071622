"""How every kernel reads weights, whether they are plain or packed."""

import triton
import triton.language as tl

from headrace.backends.cuda.packing import Packed, PackedLevel

_EACH_BYTE = tl.constexpr(0x01010101)
_ONE = tl.constexpr(0x3F800000)
_MANTISSA_BITS = tl.constexpr(23)


@triton.jit
def weight_tile(
    weight: Packed | tl.tensor,
    rows: tl.tensor,  # int64, and all inside the matrix
    first: tl.tensor,  # a multiple of `width`
    inputs: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """[row, input from `first` on]. What lies past a row's end is finite, but need not be 0."""
    if isinstance(weight, tl.tensor):
        columns = (first + tl.arange(0, width))[None, :]
        tile = tl.load(weight + rows[:, None] * inputs + columns, columns < inputs, 0.0)
    else:
        tile = _dequantized(weight, rows, first, inputs, width).reshape(rows.shape[0], width)
    return tile


@triton.jit
def _dequantized(
    weight: Packed, rows: tl.tensor, first: tl.tensor, inputs: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """[row, unit, input] in float32."""
    unit: tl.constexpr = weight.unit
    row_units: tl.constexpr = (inputs + unit - 1) // unit
    low_bits: tl.constexpr = 8 if weight.bits == 8 else 4
    unit_words: tl.constexpr = unit * low_bits // 32
    rows = rows[:, None, None]
    units = (tl.arange(0, width // unit) + first // unit)[None, :, None]
    inside = units < row_units
    # Or Triton would give a thread the top bits of four units, and trade them between threads.
    places = tl.max_contiguous(rows * row_units + units, (1, 1, 1))

    words = tl.load(weight.low + places * unit_words + tl.arange(0, unit_words), inside, 0)
    if weight.bits == low_bits:
        codes = _fields(words, low_bits, 32 // low_bits)
    else:
        # Each step here makes four whole codes at once, a byte each.
        high_bits: tl.constexpr = weight.bits - low_bits
        tops: tl.constexpr = (2**high_bits - 1) * _EACH_BYTE
        high = tl.load(weight.high + places, inside, 0) >> tl.arange(0, unit_words) * 2 * high_bits
        evens = (words & 15 * _EACH_BYTE) | (high & tops) << 4
        odds = (words >> 4 & 15 * _EACH_BYTE) | (high >> high_bits & tops) << 4
        codes = tl.join(_fields(evens, weight.bits, 4), _fields(odds, weight.bits, 4))
    codes = codes.reshape(rows.shape[0], width // unit, unit)

    scales = _factors(weight.scale, rows, units * unit, inside, inputs)
    if weight.is_float:
        # Ampere cannot convert a float8. Set in a float32, its fields mean its value / 2^120.
        values = (codes << 24 >> 4 & ~0x78000000).to(tl.float32, bitcast=True)
        values *= scales * 2.0**120
    else:
        offsets = tl.zeros_like(scales)
        if isinstance(weight.offset.blocks, tl.tensor):
            offsets = _factors(weight.offset, rows, units * unit, inside, inputs)
        if isinstance(weight.table, tl.tensor):
            table = tl.load(weight.table + tl.arange(0, 16))
            values = tl.gather(table, codes.reshape(codes.numel), 0).reshape(codes.shape)
        else:
            # At the top of 1.0's mantissa, a code makes 1 + code / 2^bits with no slow conversion.
            values = (codes << _MANTISSA_BITS - weight.bits | _ONE).to(tl.float32, bitcast=True)
            offsets -= scales * (2**weight.bits + weight.zero)
            scales *= 2**weight.bits
        values = values * scales + offsets
    return values


@triton.jit
def _fields(words: tl.tensor, bits: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """The low `bits` of each of a word's `count` fields, in new dimensions of 2.

    A join keeps them in the thread that loaded the word, and a broadcast shift would not.
    """
    stride: tl.constexpr = 32 // count
    if count == 1:
        fields = words & 2**bits - 1
    else:
        evens = _fields(words, bits, count // 2)
        fields = tl.join(evens, _fields(words >> stride, bits, count // 2))
    return fields


@triton.jit
def _factors(
    level: PackedLevel, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, inputs: tl.constexpr
) -> tl.tensor:
    blocks = rows * ((inputs + level.block - 1) // level.block) + columns // level.block
    factors = tl.load(level.blocks + blocks, inside, 0.0).to(tl.float32)
    if isinstance(level.steps, tl.tensor):
        groups = rows * ((inputs + level.group - 1) // level.group) + columns // level.group
        factors *= tl.load(level.steps + groups, inside, 0).to(tl.float32)
    return factors

"""Unpacks GGUF's block types into the one quantized form, and widens the types that it lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from headrace.model.quantized import MXFP4, MXFP4_SCALES, Factors, Level, Quantized, Scheme

Array = NDArray[Any]

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

# Larger temporaries would leave the cache, and be paged in afresh each time.
_WEIGHTS_AT_ONCE = 1 << 18
_EACH_BYTE = 0x0101010101010101
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _BlockType(NamedTuple):
    scheme: Scheme
    layout: list[tuple[str, str]]
    """The fields of a block, as numpy names their types."""
    unpack: Callable[[Array, Array], None]
    """Writes the blocks' codes, eight to a word, into its second argument."""
    levels: Callable[[Array], list[tuple[Array, ...]]]
    """Each level's factors as 16-bit patterns, and then any steps."""


def scheme_of(kind: Type) -> Scheme | None:
    return _KEPT[kind].scheme if kind in _KEPT else None


def is_readable(kind: Type) -> bool:
    if kind in FLOATS or kind in _KEPT:
        return True
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def decode(rows: NDArray[np.uint8], kind: Type) -> Quantized | Tensor:
    """`rows` is [row, byte]. A type that has no scheme gives floats."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    if kind not in _KEPT:
        return torch.from_numpy(dequantize(rows, kind))
    scheme, layout, unpack, levels = _KEPT[kind]
    blocks = rows.reshape(-1).view(layout)
    block_weights = GGML_QUANT_SIZES[kind][0]
    codes = np.empty((len(blocks), block_weights), np.uint8)
    for first in range(0, len(blocks), step := _WEIGHTS_AT_ONCE // block_weights):
        unpack(blocks[first : first + step], codes[first : first + step].ravel().view(np.uint64))

    def by_row(numbers: Array, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(numbers.reshape(len(rows), -1).view(np.uint8)).view(dtype)

    factors = (
        Factors(by_row(numbers, scheme.scale.dtype), *(by_row(each, torch.int8) for each in steps))
        for numbers, *steps in levels(blocks)
    )
    return Quantized(scheme, by_row(codes, torch.uint8), tuple(factors))


def _spread(field: Array, bits: int, run: int, out: Array, to_bit: int = 0) -> Array:
    """Fills `out` with a byte for each group of `bits` bits, which moves to `to_bit`.

    Each `run` bytes give their lowest groups first, then their next ones, and so on. The arithmetic
    is on whole words and the moves are of whole runs, since numpy is slow over short rows.
    """
    words = field.copy().view(np.uint64)
    mask = np.uint64(_EACH_BYTE * ((1 << bits) - 1) << to_bit)
    runs, groups = out.view(f"V{run}").reshape(-1, 8 // bits), np.empty_like(words)
    for index, bit in enumerate(range(0, 8, bits)):
        shift = np.right_shift if bit > to_bit else np.left_shift
        moved = words if bit == to_bit else shift(words, np.uint64(abs(bit - to_bit)), out=groups)
        runs[:, index] = np.bitwise_and(moved, mask, out=groups).view(runs.dtype)
    return out


def _four_bits(blocks: Array, out: Array) -> None:
    _spread(blocks["low"], 4, 16, out)


def _five_bits(blocks: Array, out: Array) -> None:
    _four_bits(blocks, out)
    high = np.unpackbits(blocks["high"].copy().view(np.uint8), bitorder="little").view(np.uint64)
    out |= np.left_shift(high, np.uint64(4), out=high)


def _eight_bits(blocks: Array, out: Array) -> None:
    out.view("V32")[:] = blocks["signed"]
    out ^= np.uint64(_EACH_BYTE * 128)


def _four_bits_k(blocks: Array, out: Array) -> None:
    _spread(blocks["low"], 4, 32, out)


def _five_bits_k(blocks: Array, out: Array) -> None:
    _four_bits_k(blocks, out)
    out |= _spread(blocks["high"], 1, 32, np.empty_like(out), to_bit=4)


def _six_bits_k(blocks: Array, out: Array) -> None:
    _spread(blocks["low"], 4, 64, out)
    out |= _spread(blocks["high"], 2, 32, np.empty_like(out), to_bit=4)


def _scale(blocks: Array) -> list[tuple[Array, ...]]:
    return [(blocks["scale"].copy(),)]


def _scale_and_offset(blocks: Array) -> list[tuple[Array, ...]]:
    return [(blocks["scale"].copy(),), (blocks["offset"].copy(),)]


def _six_bit_steps(blocks: Array) -> list[tuple[Array, ...]]:
    """Four steps have six bits of a byte each. Four more have the top two, and a shared nibble."""
    shared = blocks["nibbles"].copy()

    def steps(own: Array, nibbles: Array) -> Array:
        return np.stack([own & 0x3F3F3F3F, own >> 2 & 0x30303030 | nibbles & 0x0F0F0F0F], -1)

    return [
        (blocks["scale"].copy(), steps(blocks["scale_steps"].copy(), shared)),
        # The file subtracts its minimum, so the sign bit flips.
        (blocks["minimum"] ^ 0x8000, steps(blocks["minimum_steps"].copy(), shared >> 4)),
    ]


def _byte_steps(blocks: Array) -> list[tuple[Array, ...]]:
    return [(blocks["scale"].copy(), blocks["steps"].copy())]


def _split_steps(blocks: Array) -> list[tuple[Array, ...]]:
    """Eight steps, each with four bits in one field and two in another, and 32 too large."""
    low, high = blocks["low_steps"].copy(), blocks["high_steps"].copy()
    steps = np.empty((len(blocks), 8), np.uint8)
    for index in range(8):
        steps[:, index] = low >> 4 * index & 15 | (high >> 2 * index & 3) << 4
    return [(blocks["scale"].copy(), steps - np.uint8(32))]


def _power_of_two(blocks: Array) -> list[tuple[Array, ...]]:
    return [(MXFP4_SCALES.view(torch.int16).numpy()[blocks["exponent"]],)]


_FLAT = Level(torch.float16, 32)
_STEPPED = Level(torch.float16, 256, 32)
_SCALE, _OFFSET = ("scale", "<u2"), ("offset", "<u2")
_LOW, _HIGH, _LOW_K = ("low", "V16"), ("high", "V4"), ("low", "V128")
_HEAD_K = [
    *(_SCALE, ("minimum", "<u2")),
    *(("scale_steps", "<u4"), ("minimum_steps", "<u4"), ("nibbles", "<u4")),
]
_KEPT = {
    Type.Q4_0: _BlockType(Scheme(4, _FLAT, zero=8), [_SCALE, _LOW], _four_bits, _scale),
    Type.Q4_1: _BlockType(
        Scheme(4, _FLAT, _FLAT), [_SCALE, _OFFSET, _LOW], _four_bits, _scale_and_offset
    ),
    Type.Q5_0: _BlockType(Scheme(5, _FLAT, zero=16), [_SCALE, _HIGH, _LOW], _five_bits, _scale),
    Type.Q5_1: _BlockType(
        Scheme(5, _FLAT, _FLAT), [_SCALE, _OFFSET, _HIGH, _LOW], _five_bits, _scale_and_offset
    ),
    Type.Q8_0: _BlockType(
        Scheme(8, _FLAT, zero=128), [_SCALE, ("signed", "V32")], _eight_bits, _scale
    ),
    Type.Q4_K: _BlockType(
        Scheme(4, _STEPPED, _STEPPED), [*_HEAD_K, _LOW_K], _four_bits_k, _six_bit_steps
    ),
    Type.Q5_K: _BlockType(
        Scheme(5, _STEPPED, _STEPPED),
        [*_HEAD_K, ("high", "V32"), _LOW_K],
        _five_bits_k,
        _six_bit_steps,
    ),
    Type.Q6_K: _BlockType(
        Scheme(6, Level(torch.float16, 256, 16), zero=32),
        [_LOW_K, ("high", "V64"), ("steps", "V16"), _SCALE],
        _six_bits_k,
        _byte_steps,
    ),
    Type.IQ4_NL: _BlockType(Scheme(4, _FLAT, table=_IQ4), [_SCALE, _LOW], _four_bits, _scale),
    Type.IQ4_XS: _BlockType(
        Scheme(4, _STEPPED, table=_IQ4),
        [_SCALE, ("high_steps", "<u2"), ("low_steps", "<u4"), _LOW_K],
        _four_bits,
        _split_steps,
    ),
    Type.MXFP4: _BlockType(MXFP4, [("exponent", "u1"), _LOW], _four_bits, _power_of_two),
}

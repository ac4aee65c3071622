"""Ranking logits without sorting them, through integers that stand in the same order."""

import triton
import triton.language as tl

from headrace.sampler import reference
from headrace.sampler.triton.layout import IMPOSSIBLE

MASS_SCALE = tl.constexpr(float(reference.MASS_SCALE))
NOBODY = tl.constexpr(-(2**63) + 1)
"""An entry below every token's."""
BLOCK = tl.constexpr(1024)
PIVOTS = tl.constexpr(4)


@triton.jit
def to_key(values: tl.tensor) -> tl.tensor:
    """Both zeros get one key, since they tie."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_key(keys: tl.tensor) -> tl.tensor:
    magnitudes = tl.abs(keys).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -magnitudes, magnitudes)


@triton.jit
def to_entry(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The greatest entry has the greatest value and, among those that tie, the lowest token."""
    return (to_key(values).to(tl.int64) << 32) + (0x7FFFFFFF - tokens)


@triton.jit
def token_of(entries: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (entries & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def mass(logits: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Probability in fixed point, so that neither order nor splitting can change a sum."""
    return (tl.exp((logits - peak) * inverse_temperature) * MASS_SCALE).to(tl.int32).to(tl.int64)


@triton.jit
def share_of(total_mass: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return tl.ceil(top_p.to(tl.float64) * total_mass.to(tl.float64)).to(tl.int64)


@triton.jit
def find_cutoff(
    logits: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    by_mass: tl.constexpr,
) -> tl.tensor:
    """The highest value at which the logits that reach it number, or weigh, `needed`.

    It lies from `floor` to `ceiling`, and is `floor` if none above does. Each pass cuts the range
    to a fifth, so 14 are the most.
    """
    low, high = to_key(floor).to(tl.int64), to_key(ceiling).to(tl.int64)
    while low < high:
        pivots = low + ((high - low) * (1 + tl.arange(0, PIVOTS)) + PIVOTS) // (PIVOTS + 1)
        thresholds = from_key(pivots)
        sums = tl.zeros((PIVOTS, BLOCK), tl.int64 if by_mass else tl.int32)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            values = tl.load(logits + places, places < count, IMPOSSIBLE)
            reaches = values[None, :] >= thresholds[:, None]
            if by_mass:
                sums += tl.where(reaches, mass(values, peak, inverse_temperature)[None, :], 0)
            else:
                sums += reaches.to(tl.int32)
        enough = tl.sum(sums, 1) >= needed
        high = tl.min(tl.where(enough, high, pivots - 1), 0)
        low = tl.max(tl.where(enough, pivots, low), 0)
    return from_key(low)

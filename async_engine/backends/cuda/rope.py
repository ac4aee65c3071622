"""Rotary positions, and all else that happens to a head between its projection and attention."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, PLACES_PER_BLOCK, POSITION, SLOT, TOKEN_WORDS
from headrace.model.description import Attention
from headrace.model.stored import Vector

# What one warp holds with registers to spare.
_PAIRS_PER_PROGRAM = 256


def make_rotations(tokens: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    half = len(frequencies)
    made = frequencies.new_empty(len(tokens), 2 * half)
    _make_rotations[len(tokens),](
        tokens, frequencies, made, scale, half, triton.next_power_of_2(half), num_warps=2, **FUSED
    )
    return made


def rope_and_store(
    tokens: Tensor,
    tables: Tensor,
    projected: Tensor,
    rotations: Tensor | None,
    kv: Tensor,
    attention: Attention,
    vectors: dict[Vector, Tensor],
) -> None:
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    kv_heads, half = attention.cache.heads * attention.stores, attention.cache.head_dim // 2
    block = triton.next_power_of_2(half)
    head_block = max(1, _PAIRS_PER_PROGRAM // block)
    _rope_and_store[len(projected), triton.cdiv(attention.heads + 2 * kv_heads, head_block)](
        tokens,
        tables,
        tables.stride(0),
        projected,
        rotations,
        *kv,
        *(vectors[norm.weight] if norm else None for norm in norms),
        *(float(norm.epsilon) if norm else 0.0 for norm in norms),
        growth=float(attention.query_growth),
        growth_period=attention.growth_period,
        width=projected.shape[1],
        query_heads=attention.heads,
        kv_heads=kv_heads,
        half=half,
        turned=0 if rotations is None else rotations.shape[1] // 2,
        head_block=head_block,
        block=block,
        num_warps=1,
        **FUSED,
    )


@triton.jit
def _make_rotations(
    tokens: tl.tensor,
    frequencies: tl.tensor,  # [half]
    rotations: tl.tensor,  # out: [tokens, cosines or sines, half]
    scale: tl.tensor,
    half: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    position = tl.load(tokens + row * TOKEN_WORDS + POSITION).to(tl.float32)
    angles = position * tl.load(frequencies + pairs, pairs < half, 0.0)
    tl.store(rotations + row * 2 * half + pairs, tl.cos(angles) * scale, pairs < half)
    tl.store(rotations + (row * 2 + 1) * half + pairs, tl.sin(angles) * scale, pairs < half)


@triton.jit
def _rope_and_store(
    tokens: tl.tensor,
    tables: tl.tensor,  # [slots, table_width]
    table_width: tl.tensor,
    projected: tl.tensor,  # in and out: [tokens, width], as query, key and value heads
    rotations: tl.tensor | None,  # [tokens, cosines or sines, turned]
    keys: tl.tensor,  # out: [places, KV heads, 2 * half]
    values: tl.tensor,  # out
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    value_norm: tl.tensor | None,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    growth: tl.constexpr,
    growth_period: tl.constexpr,
    width: tl.constexpr,
    query_heads: tl.constexpr,
    kv_heads: tl.constexpr,  # 0 if the layer stores nothing
    half: tl.constexpr,
    turned: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program takes a few neighbouring heads of any kind. One warp, since it works in place."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + row * TOKEN_WORDS + POSITION)
    if position < 0:
        return
    heads = tl.program_id(1) * head_block + tl.arange(0, head_block)[:, None]
    key_heads, value_heads = heads - query_heads, heads - query_heads - kv_heads
    is_query = heads < query_heads
    is_key = (key_heads >= 0) & (value_heads < 0)
    is_value = (value_heads >= 0) & (value_heads < kv_heads)

    # The columns that rope leaves alone form pairs too, which turn by no angle.
    pairs = tl.arange(0, block)[None, :]
    lows = tl.where(pairs < turned, pairs, pairs + turned)
    highs = tl.where(pairs < turned, pairs + turned, pairs + half)
    inside = pairs < half
    own = projected + row * width + heads * 2 * half
    low = tl.load(own + lows, (value_heads < kv_heads) & inside, 0.0).to(tl.float32)
    high = tl.load(own + highs, (value_heads < kv_heads) & inside, 0.0).to(tl.float32)
    if query_norm is not None:
        low, high = _normed(low, high, lows, highs, is_query, query_norm, query_epsilon, half)
    if key_norm is not None:
        low, high = _normed(low, high, lows, highs, is_key, key_norm, key_epsilon, half)
    if value_norm is not None:
        low, high = _normed(low, high, lows, highs, is_value, value_norm, value_epsilon, half)
    if rotations is not None:
        cos = tl.load(rotations + row * 2 * turned + pairs, pairs < turned, 1.0)
        sin = tl.load(rotations + (row * 2 + 1) * turned + pairs, pairs < turned, 0.0)
        cos, sin = tl.where(is_value, 1.0, cos), tl.where(is_value, 0.0, sin)
        low, high = low * cos - high * sin, high * cos + low * sin
    if growth != 0:
        grown = 1 + growth * tl.log((1 + position // growth_period).to(tl.float32))
        factors = tl.where(is_query, grown, 1.0)
        low, high = low * factors, high * factors

    tl.store(own + lows, low, is_query & inside)
    tl.store(own + highs, high, is_query & inside)
    if kv_heads > 0:
        table = tables + tl.load(tokens + row * TOKEN_WORDS + SLOT).to(tl.int64) * table_width
        place = tl.load(table + position // PLACES_PER_BLOCK) * PLACES_PER_BLOCK
        first_head = (place + position % PLACES_PER_BLOCK) * kv_heads
        cached_keys = keys + (first_head + key_heads) * 2 * half
        tl.store(cached_keys + lows, low, is_key & inside)
        tl.store(cached_keys + highs, high, is_key & inside)
        cached_values = values + (first_head + value_heads) * 2 * half
        tl.store(cached_values + lows, low, is_value & inside)
        tl.store(cached_values + highs, high, is_value & inside)


@triton.jit
def _normed(
    low: tl.tensor,  # [heads, pairs]
    high: tl.tensor,
    lows: tl.tensor,  # their columns
    highs: tl.tensor,
    picked: tl.tensor,  # the heads that this norm is for
    weight: tl.tensor,
    epsilon: tl.tensor,
    half: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * half) + epsilon)[:, None]
    low_gain = scale * tl.load(weight + lows, highs < 2 * half, 0.0)
    high_gain = scale * tl.load(weight + highs, highs < 2 * half, 0.0)
    return tl.where(picked, low * low_gain, low), tl.where(picked, high * high_gain, high)

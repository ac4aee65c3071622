"""The kernels that work on one token at a time. They compute in float32."""

import triton
import triton.language as tl

from headrace.backends.cuda.batch import PLACES_PER_BLOCK, POSITION, SLOT, TOKEN_ID, TOKEN_WORDS

GATE_TILE = tl.constexpr(1024)


@triton.jit
def embed(
    tokens: tl.tensor,
    last_tokens: tl.tensor,  # [slots]
    table: tl.tensor,  # [vocab, width]
    embedded: tl.tensor,  # out: [tokens, width]
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token_id = tl.load(tokens + row * TOKEN_WORDS + TOKEN_ID)
    if token_id < 0:
        token_id = tl.load(last_tokens + tl.load(tokens + row * TOKEN_WORDS + SLOT))
    columns = tl.arange(0, block)
    values = tl.load(table + token_id.to(tl.int64) * width + columns, columns < width)
    tl.store(embedded + row * width + columns, values, columns < width)


@triton.jit
def make_rotations(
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
def add_norm(
    residual: tl.tensor,  # in and out: [tokens, width]
    update: tl.tensor | None,
    weight: tl.tensor,
    normed: tl.tensor,  # out
    epsilon: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    summed = tl.load(residual + places, inside, 0.0)
    if update is not None:
        addend = tl.load(update + places, inside, 0.0).to(tl.float32)
        summed = (summed.to(tl.float32) + addend).to(summed.dtype)
    values = summed.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + epsilon)
    tl.store(normed + places, values * tl.load(weight + columns, inside).to(tl.float32), inside)
    if update is not None:
        # Only now, as the sum is a barrier: warps that share an element have all read it.
        tl.store(residual + places, summed, inside)


@triton.jit
def gate(
    gates_and_values: tl.tensor,  # [tokens, 2, width]
    gated: tl.tensor,  # out: [tokens, width]
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * GATE_TILE + tl.arange(0, GATE_TILE)
    sources, inside = gates_and_values + row * 2 * width + columns, columns < width
    gates = tl.load(sources, inside, 0.0).to(tl.float32)
    values = tl.load(sources + width, inside, 0.0).to(tl.float32)
    tl.store(gated + row * width + columns, gates * tl.sigmoid(gates) * values, inside)


@triton.jit
def rope_and_store(
    tokens: tl.tensor,
    tables: tl.tensor,  # [slots, table_width]
    table_width: tl.tensor,
    qkv: tl.tensor,  # in and out: [tokens, query heads, then KV heads twice, 2 * half]
    rotations: tl.tensor,
    norms: tl.tensor | None,  # [queries or keys, 2 * half]
    keys: tl.tensor,  # out: [places, KV heads, 2 * half]
    values: tl.tensor,  # out
    epsilon: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,  # more than `group`
    block: tl.constexpr,
) -> None:
    """A program takes one KV head and its group of queries. One warp, since it works in place."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(tokens + row * TOKEN_WORDS + POSITION)
    if position < 0:
        return
    table = tables + tl.load(tokens + row * TOKEN_WORDS + SLOT).to(tl.int64) * table_width
    place = tl.load(table + position // PLACES_PER_BLOCK) * PLACES_PER_BLOCK
    cached = ((place + position % PLACES_PER_BLOCK) * kv_heads + kv_head) * 2 * half

    # The key is rotated as one more member of the group.
    members, pairs = tl.arange(0, head_block)[:, None], tl.arange(0, block)[None, :]
    is_query, is_key = (members < group) & (pairs < half), (members == group) & (pairs < half)
    qkv += row * kv_heads * (group + 2) * 2 * half
    heads = tl.where(members < group, kv_head * group + members, kv_heads * group + kv_head)
    lows = qkv + heads * 2 * half + pairs
    low = tl.load(lows, is_query | is_key, 0.0).to(tl.float32)
    high = tl.load(lows + half, is_query | is_key, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * half) + epsilon)[:, None]
        weights = norms + tl.where(members < group, 0, 2 * half) + pairs
        low *= scale * tl.load(weights, is_query | is_key, 0.0).to(tl.float32)
        high *= scale * tl.load(weights + half, is_query | is_key, 0.0).to(tl.float32)
    cos = tl.load(rotations + row * 2 * half + pairs, pairs < half, 0.0)
    sin = tl.load(rotations + (row * 2 + 1) * half + pairs, pairs < half, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(lows, low, is_query)
    tl.store(lows + half, high, is_query)
    key_lows = tl.broadcast_to(keys + cached + pairs, (head_block, block))
    tl.store(key_lows, low, is_key)
    tl.store(key_lows + half, high, is_key)

    dims = tl.arange(0, 2 * block)
    value = tl.load(qkv + (kv_heads * (group + 1) + kv_head) * 2 * half + dims, dims < 2 * half)
    tl.store(values + cached + dims, value, dims < 2 * half)

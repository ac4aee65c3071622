"""The convolution and the delta rule. A program follows one span, for a strip of its state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, POSITION, RESTORE, SAVE, SLOT, TOKEN_WORDS, Batch
from headrace.backends.torch_memory import Memory
from headrace.model.description import UNIT_LENGTH_EPSILON, Convolution, DeltaRule
from headrace.model.stored import Vector

# Tokens and channels of a convolution's tile.
_DECODE_TILE = 1, 512
_PREFILL_TILE = 16, 64
# Of a delta rule's state. One warp holds them, so that a sum over the keys needs no barrier.
_STRIP_ELEMENTS = 2048
_UNIT_LENGTH_EPSILON = tl.constexpr(UNIT_LENGTH_EPSILON)


def convolve(
    batch: Batch,
    memory: Memory,
    projected: Tensor,
    convolution: Convolution,
    vectors: dict[Vector, Tensor],
) -> Tensor:
    assert batch.spans is not None
    taps, channels = convolution.taps.shape
    token_block, channel_block = _PREFILL_TILE if batch.prefill_tiles else _DECODE_TILE
    convolved = projected.new_empty(len(projected), channels)
    _convolve[len(batch.spans), triton.cdiv(channels, channel_block)](
        batch.spans,
        batch.tokens,
        memory.states[convolution],
        memory.first_snapshot,
        projected,
        vectors[convolution.taps],
        vectors[convolution.bias] if convolution.bias else None,
        convolved,
        convolution.gated,
        projected.shape[1],
        channels,
        taps - 1,
        triton.next_power_of_2(taps),
        token_block,
        channel_block,
        **FUSED,
    )
    return convolved


def read_by_delta_rule(
    batch: Batch,
    memory: Memory,
    convolved: Tensor,
    projected: Tensor,
    rule: DeltaRule,
    vectors: dict[Vector, Tensor],
) -> Tensor:
    """What each query reads from its state, in float32, before the norm and the gate."""
    assert batch.spans is not None
    heads, key_block = rule.value_heads, triton.next_power_of_2(rule.key_dim)
    strip = min(triton.next_power_of_2(rule.value_dim), max(1, _STRIP_ELEMENTS // key_block))
    read = convolved.new_empty(len(convolved), heads * rule.value_dim, dtype=torch.float32)
    _delta_rule[len(batch.spans), heads, triton.cdiv(rule.value_dim, strip)](
        batch.spans,
        batch.tokens,
        memory.states[rule],
        memory.first_snapshot,
        convolved,
        projected,
        vectors[rule.log_rate],
        vectors[rule.step_bias],
        read,
        rule.key_dim**-0.5,
        projected.shape[1],
        rule.key_heads,
        rule.key_dim,
        heads,
        rule.value_dim,
        key_block,
        strip,
        num_warps=1,
        **FUSED,
    )
    return read


@triton.jit
def _open_span(
    spans: tl.tensor, tokens: tl.tensor, first_snapshot: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Its first row, length and position, and which states it starts from and ends in."""
    span = spans + 2 * tl.program_id(0)
    first_row = tl.load(span).to(tl.int64)
    token = tokens + first_row * TOKEN_WORDS
    slot, restore = tl.load(token + SLOT).to(tl.int64), tl.load(token + RESTORE).to(tl.int64)
    source = tl.where(restore < 0, slot, first_snapshot + restore)
    return first_row, tl.load(span + 1), tl.load(token + POSITION), source, slot


@triton.jit
def _convolve(
    spans: tl.tensor,
    tokens: tl.tensor,
    states: tl.tensor,  # in and out: [states, history, channels]
    first_snapshot: tl.tensor,
    projected: tl.tensor,  # [tokens, width]
    taps: tl.tensor,  # [history + 1, channels]
    bias: tl.tensor | None,
    convolved: tl.tensor,  # out: [tokens, channels]
    gated: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    history: tl.constexpr,
    history_block: tl.constexpr,
    token_block: tl.constexpr,
    channel_block: tl.constexpr,
) -> None:
    first_row, count, start, source, slot = _open_span(spans, tokens, first_snapshot)
    if count == 0:
        return
    columns = tl.program_id(1) * channel_block + tl.arange(0, channel_block)[None, :]
    inside = columns < channels
    rows = projected + first_row * width + columns
    past = states + (source + 1) * history * channels + columns

    for done in range(0, count, token_block):
        offsets = (done + tl.arange(0, token_block)[:, None]).to(tl.int64)
        present = (offsets < count) & inside
        saves = tl.load(tokens + (first_row + offsets) * TOKEN_WORDS + SAVE, offsets < count, -1)
        saved = states + (first_snapshot + saves).to(tl.int64) * history * channels + columns
        sums = tl.zeros((token_block, channel_block), tl.float32)
        for tap in tl.static_range(history + 1):
            x = _inputs(rows, past, offsets + tap - history, present, start, gated, width, channels)
            sums += x * tl.load(taps + tap * channels + columns, inside, 0.0)
            if tap > 0:
                # The state after a token is all of its inputs but the oldest.
                tl.store(saved + (tap - 1) * channels, x, (saves >= 0) & inside)
        if bias is not None:
            sums += tl.load(bias + columns, inside, 0.0)
        if gated:
            sums *= tl.load(rows + offsets * width + channels, present, 0.0).to(tl.float32)
        else:
            sums *= tl.sigmoid(sums)
        tl.store(convolved + (first_row + offsets) * channels + columns, sums, present)

    ages = tl.arange(0, history_block)[:, None].to(tl.int64)
    kept = (ages < history) & inside
    newest = _inputs(rows, past, count - history + ages, kept, start, gated, width, channels)
    # A short span moves the state along in place, so every warp must have read it first.
    tl.debug_barrier()
    tl.store(states + (slot * history + ages) * channels + columns, newest, kept)


@triton.jit
def _inputs(
    rows: tl.tensor,  # the span's first
    past: tl.tensor,  # the end of the state that it starts from
    offsets: tl.tensor,  # negative ones lie in that state
    wanted: tl.tensor,
    start: tl.tensor,
    gated: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tensor:
    is_new = wanted & (offsets >= 0)
    new = tl.load(rows + offsets * width, is_new, 0.0).to(tl.float32)
    if gated:
        new *= tl.load(rows + offsets * width + 2 * channels, is_new, 0.0).to(tl.float32)
    old = tl.load(past + offsets * channels, wanted & (offsets < 0) & (offsets >= -start), 0.0)
    return tl.where(offsets >= 0, new, old)


@triton.jit
def _delta_rule(
    spans: tl.tensor,
    tokens: tl.tensor,
    states: tl.tensor,  # in and out: [states, heads, key_dim, value_dim]
    first_snapshot: tl.tensor,
    convolved: tl.tensor,  # [tokens, queries then keys then values]
    projected: tl.tensor,  # [tokens, width], which end in the strengths and the steps
    log_rates: tl.tensor,  # [heads]
    step_biases: tl.tensor,
    read: tl.tensor,  # out: [tokens, heads, value_dim]
    scale: tl.tensor,
    width: tl.constexpr,
    key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    heads: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """The state's columns never mix, so a strip of them stays in registers for the whole span."""
    first_row, count, start, source, slot = _open_span(spans, tokens, first_snapshot)
    if count == 0:
        return
    key_width: tl.constexpr = key_heads * key_dim
    channels: tl.constexpr = 2 * key_width + heads * value_dim
    state_size: tl.constexpr = heads * key_dim * value_dim
    head, dims = tl.program_id(1), tl.arange(0, key_block)[:, None]
    columns = tl.program_id(2) * strip + tl.arange(0, strip)[None, :]
    in_key, in_value = dims < key_dim, columns < value_dim
    cells, inside = (head * key_dim + dims) * value_dim + columns, in_key & in_value
    queries = convolved + head // (heads // key_heads) * key_dim + dims
    values = convolved + 2 * key_width + head * value_dim + columns
    strengths = projected + width - 2 * heads + head
    rate, step_bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)

    state = tl.where(start > 0, tl.load(states + source * state_size + cells, inside, 0.0), 0.0)
    for offset in range(count):
        row = first_row + offset
        query = tl.load(queries + row * channels, in_key, 0.0).to(tl.float32)
        key = tl.load(queries + row * channels + key_width, in_key, 0.0).to(tl.float32)
        value = tl.load(values + row * channels, in_value, 0.0).to(tl.float32)
        strength = 1 / (1 + tl.exp(-tl.load(strengths + row * width).to(tl.float32)))
        step = tl.load(strengths + row * width + heads).to(tl.float32) + step_bias
        save = tl.load(tokens + row * TOKEN_WORDS + SAVE).to(tl.int64)

        # A softplus whose exponential cannot overflow.
        state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        key *= tl.rsqrt(tl.sum(key * key, 0) + _UNIT_LENGTH_EPSILON)[None, :]
        state += key * (strength * (value - tl.sum(key * state, 0)[None, :]))
        factor = scale * tl.rsqrt(tl.sum(query * query, 0) + _UNIT_LENGTH_EPSILON)
        result = (tl.sum(query * state, 0) * factor)[None, :]
        tl.store(read + (row * heads + head) * value_dim + columns, result, in_value)
        if save >= 0:
            tl.store(states + (first_snapshot + save) * state_size + cells, state, inside)
    tl.store(states + slot * state_size + cells, state, inside)

"""The kernels that work on one token at a time. They compute in float32."""

import triton
import triton.language as tl

from headrace.backends.cuda.batch import SLOT, TOKEN_ID, TOKEN_WORDS

COLUMN_TILE = tl.constexpr(1024)
NOTHING = tl.constexpr(float("-inf"))
_NO_LIMIT = tl.constexpr(float("inf"))


@triton.jit
def embed(
    tokens: tl.tensor,
    last_tokens: tl.tensor,  # [slots]
    table: tl.tensor,  # [vocab, width]
    embedded: tl.tensor,  # out: [tokens, width]
    scale: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token_id = tl.load(tokens + row * TOKEN_WORDS + TOKEN_ID)
    if token_id < 0:
        token_id = tl.load(last_tokens + tl.load(tokens + row * TOKEN_WORDS + SLOT))
    columns = tl.arange(0, block)
    values = tl.load(table + token_id.to(tl.int64) * width + columns, columns < width)
    tl.store(embedded + row * width + columns, values.to(tl.float32) * scale, columns < width)


@triton.jit
def add_norm(
    residual: tl.tensor,  # in and out: [tokens, width]
    update: tl.tensor | None,
    weight: tl.tensor | None,
    normed: tl.tensor,  # out, which may be `residual`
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
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / width + epsilon)
        values *= tl.load(weight + columns, inside)
    tl.store(normed + places, values, inside)
    if update is not None:
        # Only now, as the sum is a barrier: warps that share an element have all read it.
        tl.store(residual + places, summed, inside)


@triton.jit
def add(
    x: tl.tensor,  # in and out: [tokens, width]
    update: tl.tensor,
    share: tl.tensor | None,  # [tokens]
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    places, inside = row * width + columns, columns < width
    addend = tl.load(update + places, inside, 0.0).to(tl.float32)
    if share is not None:
        addend *= tl.sigmoid(tl.load(share + row).to(tl.float32))
    tl.store(x + places, tl.load(x + places, inside, 0.0).to(tl.float32) + addend, inside)


@triton.jit
def softcap(x: tl.tensor, cap: tl.constexpr, width: tl.constexpr) -> None:
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    own, inside = x + tl.program_id(0).to(tl.int64) * width + columns, columns < width
    tl.store(own, softcapped(tl.load(own, inside, 0.0).to(tl.float32), cap), inside)


@triton.jit
def softcapped(x: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    # Triton has a tanh only in NVIDIA's library, which its interpreter cannot call.
    return cap - 2 * cap / (1 + tl.exp(x * (2 / cap)))


@triton.jit
def gate(
    gates: tl.tensor,
    values: tl.tensor,
    gated: tl.tensor,  # out: [tokens, width]
    gate_stride: tl.constexpr,
    value_stride: tl.constexpr,
    width: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    value_offset: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    inside = columns < width
    gate_tile = tl.load(gates + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    value_tile = tl.load(values + row * value_stride + columns, inside, 0.0).to(tl.float32)
    result = activate(gate_tile, value_tile, slope, cubic, limit, value_offset)
    tl.store(gated + row * width + columns, result, inside)


@triton.jit
def activate(
    gates: tl.tensor,
    values: tl.tensor,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    value_offset: tl.constexpr,
) -> tl.tensor:
    """The formula of `Activation`."""
    if limit != _NO_LIMIT:
        # Not by minimum and maximum, which would turn NaN into the limit.
        gates = tl.where(gates > limit, limit, gates)
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
    exponent = slope * gates
    if cubic != 0:
        exponent += cubic * gates * gates * gates
    return gates / (1 + tl.exp(-exponent)) * (values + value_offset)

"""The kernels that work on one token at a time. They compute in float32."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, SLOT, TOKEN_ID, TOKEN_WORDS
from headrace.backends.cuda.packing import Packed
from headrace.backends.cuda.weight_tiles import weight_tile
from headrace.model.description import Activation

COLUMN_TILE = tl.constexpr(1024)
NOTHING = tl.constexpr(float("-inf"))
_NO_LIMIT = tl.constexpr(float("inf"))


def column_tiles(x: Tensor) -> tuple[int, int]:
    """The grid of a kernel whose program holds a tile of one row's columns."""
    return len(x), triton.cdiv(x.shape[1], COLUMN_TILE.value)


@triton.jit
def embed(
    tokens: tl.tensor,
    last_tokens: tl.tensor,  # [slots]
    table: Packed | tl.tensor,  # [vocab, width]
    order: tl.tensor | None,  # [width]
    embedded: tl.tensor,  # out: [tokens, width]
    scale: tl.tensor,
    width: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMN_TILE
    token_id = tl.load(tokens + row * TOKEN_WORDS + TOKEN_ID)
    if token_id < 0:
        token_id = tl.load(last_tokens + tl.load(tokens + row * TOKEN_WORDS + SLOT))
    values = weight_tile(table, token_id + tl.zeros((1,), tl.int64), first, width, COLUMN_TILE)
    columns = (first + tl.arange(0, COLUMN_TILE))[None, :]
    inside = columns < width
    if order is not None:
        columns = tl.load(order + columns, inside, 0)
    tl.store(embedded + row * width + columns, values.to(tl.float32) * scale, inside)


def reordered(x: Tensor, orders: Tensor | None, picked: Tensor | None = None) -> Tensor:
    """`x` with its columns in a piece's order. `picked` makes it a row for each expert's pick."""
    if orders is None:
        return x
    out = x.new_empty(len(x if picked is None else picked), x.shape[1])
    _reorder[column_tiles(out)](x, orders, picked, out, len(out) // len(x), x.shape[1], **FUSED)
    return out


@triton.jit
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,  # [experts, width]
    picked: tl.tensor | None,  # each pick's expert, or -1 in padding
    out: tl.tensor,
    picks_per_input: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    if picked is not None:
        orders += tl.maximum(tl.load(picked + row), 0) * width
    sources = x + row // picks_per_input * width + tl.load(orders + columns, columns < width, 0)
    tl.store(out + row * width + columns, tl.load(sources), columns < width)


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


def activated(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """Either may be some columns of a wider tensor."""
    gated, strides = gates.new_empty(gates.shape), (gates.stride(0), values.stride(0))
    gate[column_tiles(gates)](gates, values, gated, *strides, gates.shape[1], *activation, **FUSED)
    return gated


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

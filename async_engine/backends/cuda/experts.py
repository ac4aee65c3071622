"""Routed experts in a few launches, whose shapes and grids do not depend on the routing.

A *pick* is one row's choice of one expert. Row r's picks are numbered from r * chosen, best first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, POSITION, TOKEN_WORDS
from headrace.backends.cuda.packing import Packed, Placed
from headrace.backends.cuda.row_kernels import COLUMN_TILE, NOTHING, activate, activated, reordered
from headrace.backends.cuda.weight_tiles import weight_tile
from headrace.model.description import Experts
from headrace.model.weights import Weights

_PICKS_PER_PASS = tl.constexpr(1024)
# A tile's picks, its rows of weights, and the bytes of each row that one pass of its loop reads.
# With few picks for each expert the weights' bytes set the pace, and with many the multiplies do.
_SHORT_TILE = 16, 64, 256
_TALL_TILE = 64, 128, 128


def mix_experts(
    tokens: Tensor, x: Tensor, router_logits: Tensor, experts: Experts, weights: Weights[Placed]
) -> Tensor:
    """`tokens` only tells which rows are padding. Those pick no expert, and their result is 0."""
    (rows, width), count, chosen = x.shape, experts.gate_up.experts, experts.chosen
    picks, expert_block = rows * chosen, triton.next_power_of_2(count)
    picked = x.new_empty(picks, dtype=torch.int32)
    shares = x.new_empty(picks, dtype=torch.float32)
    _route[rows,](
        tokens,
        router_logits,
        weights.vectors[experts.scales] if experts.scales else None,
        picked,
        shares,
        experts.weights_sum_to_one,
        chosen,
        count,
        expert_block,
        num_warps=1,
        **FUSED,
    )
    groups, sizes = picked.new_empty(count, rows), picked.new_empty(count)
    _group[count,](picked, groups, sizes, rows, chosen, **FUSED)

    is_crowded = picks > count * _SHORT_TILE[0]
    pick_block, weight_rows, row_bytes = _TALL_TILE if is_crowded else _SHORT_TILE
    # The most that any routing needs: each expert's last tile may hold a single pick.
    tiles = min(picks, (picks + count * (pick_block - 1)) // pick_block)
    for matrix in (experts.gate_up, experts.down):
        pieces = weights.matrices[matrix]
        # A program can apply the gate only if one piece has both halves.
        halves = 2 if matrix.gated and len(pieces) == 1 else 1
        products, first = x.new_empty(picks, matrix.rows // halves), 0
        for piece in pieces:
            inputs = reordered(x, piece.orders, picked)
            outputs, output_block = piece.rows // halves, weight_rows // halves
            _grouped_product[tiles * triton.cdiv(outputs, output_block),](
                groups,
                sizes,
                rows,
                inputs,
                piece.weight,
                piece.bias,
                products[:, first:],
                products.stride(0),
                halves == 2,
                *experts.activation,
                picks_per_input=picks // len(inputs),
                experts=count,
                outputs=outputs,
                inputs=matrix.inputs,
                expert_block=expert_block,
                pick_block=pick_block,
                output_block=output_block,
                input_block=row_bytes // x.itemsize,
                num_stages=3,
                **FUSED,
            )
            first += outputs
        x = products
        if x.shape[1] > matrix.outputs:
            x = activated(x[:, : matrix.outputs], x[:, matrix.outputs :], experts.activation)

    mixed = x.new_empty(rows, width)
    _add_picks[rows, triton.cdiv(width, COLUMN_TILE.value)](
        picked, shares, x, mixed, chosen, width, **FUSED
    )
    return mixed


@triton.jit
def _route(
    tokens: tl.tensor,
    router_logits: tl.tensor,  # [rows, experts]
    scales: tl.tensor | None,  # [experts]
    picked: tl.tensor,  # out: each pick's expert, or -1 in padding
    shares: tl.tensor,  # out: each pick's weight
    sum_to_one: tl.constexpr,
    chosen: tl.constexpr,
    experts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    exists = numbers < experts
    logits = tl.load(router_logits + row * experts + numbers, exists, NOTHING).to(tl.float32)
    # NaN equals nothing, so it would leave a pick without an expert. It stays in the shares.
    ordered = tl.where(logits == logits, logits, NOTHING)
    ranks = tl.full((block,), chosen, tl.int32)
    for rank in range(chosen):
        left = exists & (ranks == chosen)
        best = tl.max(tl.where(left, ordered, NOTHING), 0)
        earliest = tl.min(tl.where(left & (ordered == best), numbers, block), 0)
        ranks = tl.where(numbers == earliest, rank, ranks)

    weights = tl.exp(logits - tl.max(ordered, 0))
    if sum_to_one:
        # Not a selection, which would drop a NaN that was not picked.
        weights *= (ranks < chosen).to(tl.float32)
    weights /= tl.sum(weights, 0)
    if scales is not None:
        weights *= tl.load(scales + numbers, exists, 0.0)
    is_padding = tl.load(tokens + row * TOKEN_WORDS + POSITION) < 0
    tl.store(picked + row * chosen + ranks, tl.where(is_padding, -1, numbers), ranks < chosen)
    tl.store(shares + row * chosen + ranks, tl.where(is_padding, 0.0, weights), ranks < chosen)


# Triton would otherwise compile it again for one row, and for a multiple of 16.
@triton.jit(do_not_specialize=["rows"])
def _group(
    picked: tl.tensor,
    groups: tl.tensor,  # out: [experts, rows], each expert's picks in ascending order
    sizes: tl.tensor,  # out: [experts], how many those are
    rows: tl.tensor,
    chosen: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    size = tl.zeros((), tl.int32)
    for first in range(0, rows * chosen, _PICKS_PER_PASS):
        picks = first + tl.arange(0, _PICKS_PER_PASS)
        own = tl.load(picked + picks, picks < rows * chosen, -1) == expert
        places = size + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(groups + expert.to(tl.int64) * rows + places, picks, own)
        size += tl.sum(own.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    groups: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,  # [picks / picks_per_input, inputs]
    weight: Packed | tl.tensor,  # [experts, outputs or twice as many, inputs]
    bias: tl.tensor | None,
    products: tl.tensor,  # out: [picks, outputs]
    stride: tl.constexpr,
    gated: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    value_offset: tl.constexpr,
    picks_per_input: tl.constexpr,
    experts: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    expert_block: tl.constexpr,
    pick_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    """A program takes a strip of outputs for a tile of one expert's picks."""
    strips: tl.constexpr = (outputs + output_block - 1) // output_block
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    numbers = tl.arange(0, expert_block)
    tiles = (tl.load(sizes + numbers, numbers < experts, 0) + pick_block - 1) // pick_block
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0).to(tl.int64)
    if expert >= experts:
        return
    first = (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * pick_block
    members = first + tl.arange(0, pick_block)
    present = members < tl.load(sizes + expert)
    picks = tl.load(groups + expert * rows + members, present, 0).to(tl.int64)

    columns, depths = strip * output_block + tl.arange(0, output_block), tl.arange(0, input_block)
    weight_rows = expert * (2 if gated else 1) * outputs + tl.minimum(columns, outputs - 1)
    sources = x + (picks // picks_per_input * inputs)[:, None] + depths[None, :]
    sums = tl.zeros((pick_block, output_block), tl.float32)
    values = tl.zeros((pick_block, output_block), tl.float32)
    for done in range(0, inputs, input_block):
        x_tile = tl.load(sources + done, present[:, None] & (depths < inputs - done)[None, :], 0.0)
        weights = weight_tile(weight, weight_rows, done, inputs, input_block)
        sums = tl.dot(x_tile, weights.to(x_tile.dtype).trans(1, 0), sums, input_precision="ieee")
        if gated:
            weights = weight_tile(weight, weight_rows + outputs, done, inputs, input_block)
            values = tl.dot(
                x_tile, weights.to(x_tile.dtype).trans(1, 0), values, input_precision="ieee"
            )
    if bias is not None:
        sums += tl.load(bias + weight_rows).to(tl.float32)[None, :]
        if gated:
            values += tl.load(bias + weight_rows + outputs).to(tl.float32)[None, :]
    if gated:
        sums = activate(sums, values, slope, cubic, limit, value_offset)
    targets = products + picks[:, None] * stride + columns[None, :]
    tl.store(targets, sums, present[:, None] & (columns < outputs)[None, :])


@triton.jit
def _add_picks(
    picked: tl.tensor,
    shares: tl.tensor,
    products: tl.tensor,  # [picks, width]
    mixed: tl.tensor,  # out: [rows, width]
    chosen: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    written = columns < tl.where(tl.load(picked + row * chosen) < 0, 0, width)
    total = tl.zeros((COLUMN_TILE,), tl.float32)
    for rank in tl.static_range(chosen):
        pick = row * chosen + rank
        product = tl.load(products + pick * width + columns, written, 0.0)
        total += tl.load(shares + pick) * product.to(tl.float32)
    tl.store(mixed + row * width + columns, total, columns < width)

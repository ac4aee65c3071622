"""Paged attention. One kernel serves prefill, in tall tiles, and decode, split along the keys."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, PLACES_PER_BLOCK, POSITION, SLOT, TOKEN_WORDS, Batch
from headrace.backends.cuda.row_kernels import NOTHING, softcapped
from headrace.backends.cuda.splits import (
    FIRST_PART,
    HIGH,
    IS_PART,
    LOW,
    MERGE_ROW,
    MERGE_WORDS,
    PART_COUNT,
    SPLIT_ROW,
    SPLIT_SLOT,
    SPLIT_WORDS,
    Division,
    SplitRule,
    divide,
)
from headrace.model.description import Attention

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
# Finite, so that a row that has met no key yet makes no NaN.
_LOWEST_SCORE = tl.constexpr(-1e30)
# The smallest Ampere card has 99 KiB of shared memory, of which reductions take a little.
_SHARED_BYTES = 98 << 10
# Two buffers each of keys and of values then fit there, beside the queries.
_KEY_TILE_BYTES = 16 << 10
# What a program of the merge holds with registers to spare.
_MERGE_TILE_FLOATS = 4096


@dataclass(frozen=True, slots=True)
class Tiling:
    """What a benchmark may vary. What is None follows the size of a head."""

    decode_keys: int | None = None
    prefill_rows: int | None = None
    prefill_keys: int | None = None
    stages: int | None = None
    """The depth of the key loop's pipeline: 3, unless that takes too much shared memory."""
    split_keys: int = 256
    """A decoding sequence that sees no more keys than this is never split."""
    programs_per_processor: int = 4
    """A step's decode keys make this many shares for each processor. No split exceeds a share."""

    def __post_init__(self) -> None:
        for name in ("decode_keys", "prefill_rows", "prefill_keys"):
            if (side := getattr(self, name)) is not None and (side < 16 or side & (side - 1)):
                raise ValueError(f"{name} is {side}, but must be a power of two from 16 up")
        for name in ("stages", "split_keys", "programs_per_processor"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"{name} is {count}, but must be at least 1")


DEFAULT_TILING = Tiling()


class PagedAttention:
    """The launches of one layer."""

    def __init__(
        self,
        attention: Attention,
        dtype: torch.dtype,
        processors: int,
        tiling: Tiling = DEFAULT_TILING,
    ) -> None:
        self._attention = attention
        self._group = attention.heads // attention.cache.heads
        self._programs = tiling.programs_per_processor * processors
        # No side of a tensor-core product is shorter than 16.
        self._dim_block = max(16, triton.next_power_of_2(attention.cache.head_dim))
        head_bytes = self._dim_block * dtype.itemsize
        keys = max(16, min(64, _KEY_TILE_BYTES // head_bytes))
        rows = max(16, triton.next_power_of_2(self._group))
        # With three stages: the queries, their weights, and two buffers each of keys and values.
        shared = max(rows, keys) * (head_bytes + keys * dtype.itemsize) + 4 * keys * head_bytes
        self._stages = tiling.stages or (3 if shared <= _SHARED_BYTES else 2)
        # A tile's rows and keys. On sm_80, tall tiles of wide heads spill with more than 32 keys.
        self._decode_shape = rows, tiling.decode_keys or keys
        self._prefill_shape = (
            max(rows, tiling.prefill_rows or keys),
            tiling.prefill_keys or (keys if self._dim_block < 128 else min(keys, 32)),
        )
        self._rule = SplitRule(
            attention.window or _NO_WINDOW,
            triton.cdiv(self._programs, attention.cache.heads),
            tiling.split_keys,
            self._decode_shape[1],
        )
        self.tile_tokens: int = self._prefill_shape[0] // self._group
        """Most tokens in a prefill tile, which has a row for each of their heads in a group."""

    def __call__(
        self,
        batch: Batch,
        tables: Tensor,
        projected: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        divisions: dict[SplitRule, Division] | None = None,
    ) -> Tensor:
        """In the result, rows of padding hold anything.

        Layers that are given the same `divisions` divide the keys once between them. It must
        start each forward pass empty, or a graph would lack the launch that fills it.
        """
        attention, rule, width = self._attention, self._rule, projected.shape[1]
        heads, kv_heads, dim = attention.heads, attention.cache.heads, attention.cache.head_dim
        attended = projected.new_empty(len(projected), heads * dim)
        gates = projected[:, -heads * dim :] if attention.gated else None

        def attend(
            tiles: Tensor,
            shape: tuple[int, int],
            split_count: Tensor | None = None,
            parts: Tensor | None = None,
            log_totals: Tensor | None = None,
        ) -> None:
            _attend[len(tiles) * kv_heads,](
                tiles,
                split_count,
                batch.tokens,
                tables,
                tables.stride(0),
                projected,
                *kv,
                sinks,
                gates,
                attended,
                parts,
                log_totals,
                rule.window,
                float(attention.scale),
                float(attention.softcap),
                width,
                kv_heads,
                self._group,
                dim,
                *shape,
                self._dim_block,
                num_stages=self._stages,
                maxnreg=_most_registers(shape[0], dim),
                **FUSED,
            )

        if batch.prefill_tiles:
            attend(batch.prefill_tiles[self.tile_tokens], self._prefill_shape)
        if (tiles := batch.decode_tiles) is None:
            return attended
        longest = min(rule.window, tables.shape[1] * PLACES_PER_BLOCK.value)
        if longest <= rule.smallest_share or rule.shares == 1:
            attend(tiles, self._decode_shape)
            return attended

        divisions = {} if divisions is None else divisions
        if rule not in divisions:
            divisions[rule] = divide(rule, tiles, batch.tokens, len(tables), longest)
        splits, split_count, merges, merge_count, most_parts = divisions[rule]
        parts = projected.new_empty(most_parts, heads, dim, dtype=torch.float32)
        log_totals = parts.new_empty(most_parts, heads)
        attend(splits, self._decode_shape, split_count, parts, log_totals)
        _merge[min(len(merges) * heads, self._programs),](
            merges,
            merge_count,
            parts,
            log_totals,
            sinks,
            gates,
            attended,
            width,
            heads,
            dim,
            min(64, _MERGE_TILE_FLOATS // self._dim_block),
            self._dim_block,
            maxnreg=128,  # Or the assembler may spill, as in `_most_registers`.
            **FUSED,
        )
        return attended


def _most_registers(rows: int, dim: int) -> int:
    """Left to choose, the assembler spills a few registers to fit one more program."""
    if rows > 16 or dim > 128:
        return 255
    # A processor then holds four programs, or the three that an H100's shared memory has room for.
    return 128 if dim <= 64 else 168


@triton.jit
def _attend(
    tiles: tl.tensor,  # with `split_count`, a division's splits
    split_count: tl.tensor | None,
    tokens: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    projected: tl.tensor,  # [tokens, width], which begin with the queries
    keys: tl.tensor,  # [places, KV heads, dim]
    values: tl.tensor,
    sinks: tl.tensor | None,  # [heads]
    gates: tl.tensor | None,  # a part of `projected`
    attended: tl.tensor,  # out: [tokens, heads, dim]
    parts: tl.tensor | None,  # out, for the splits that have siblings: [splits, heads, dim]
    log_totals: tl.tensor | None,  # out, likewise: [splits, heads]
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.constexpr,
    width: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    row_block: tl.constexpr,
    key_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    # Programs start in order, so the tiles' order holds across the KV heads too.
    tile, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if split_count is None:
        first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        if count == 0:
            return
        slot = tl.load(tokens + first_row * TOKEN_WORDS + SLOT)
        start = tl.load(tokens + first_row * TOKEN_WORDS + POSITION)
        low, high = tl.maximum(0, start + 1 - window), start + count
    else:
        split = tiles + tile * SPLIT_WORDS
        first_row, slot = tl.load(split + SPLIT_ROW), tl.load(split + SPLIT_SLOT)
        low, high = tl.load(split + LOW), tl.load(split + HIGH)
        is_part = tl.load(split + IS_PART) != 0
        if tile >= tl.load(split_count):
            return
        # The query sees every key of its split, as a token at the split's end would.
        start, count = high - 1, 1

    rows, dims = tl.arange(0, row_block), tl.arange(0, dim_block)[None, :]
    offsets, heads = rows // group, kv_head * group + rows % group
    token_rows = (first_row + offsets).to(tl.int64)
    present = (offsets < count)[:, None] & (dims < dim)
    sources = (token_rows * width + heads * dim)[:, None] + dims
    queries = tl.load(projected + sources, present, 0.0)

    peak = tl.full((row_block,), _LOWEST_SCORE, tl.float32)
    total = tl.zeros((row_block,), tl.float32)
    mixed = tl.zeros((row_block, dim_block), tl.float32)
    table = tables + slot.to(tl.int64) * table_width
    blocks = _blocks(table, low, high, key_block)
    for first_key in range(low, high, key_block):
        positions = first_key + tl.arange(0, key_block)
        # Widened last, which saves registers.
        places = blocks * PLACES_PER_BLOCK + positions % PLACES_PER_BLOCK
        # Fetched a turn ahead. Otherwise the compiler spends a stage on this load, and keys and
        # values are left with one buffer each.
        blocks = _blocks(table, first_key + key_block, high, key_block)
        # Places past the end hold anything, NaN included, so they are never read.
        cached = places[:, None].to(tl.int64) * (kv_heads * dim) + (kv_head * dim + dims)
        written = (positions < high)[:, None] & (dims < dim)
        key_tile = tl.trans(tl.load(keys + cached, written, 0.0))
        scores = tl.dot(queries, key_tile, input_precision="ieee")
        if softcap != 0:
            scores = softcapped(scores * scale, softcap) * _LOG2_E
        else:
            scores *= scale * _LOG2_E
        distance = (start + offsets)[:, None] - positions[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value_tile = tl.load(values + cached, written, 0.0)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(value_tile.dtype), value_tile, mixed, input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    mixed /= total[:, None]
    log_total = peak + tl.log2(total)
    if split_count is not None and is_part:
        targets = tile * kv_heads * group + heads
        tl.store(parts + targets[:, None] * dim + dims, mixed, present)
        tl.store(log_totals + targets, log_total, offsets < count)
        return
    mixed = _finished(mixed, log_total[:, None], heads[:, None], sinks, gates, sources, present)
    targets = token_rows * kv_heads * group + heads
    tl.store(attended + targets[:, None] * dim + dims, mixed, present)


@triton.jit
def _blocks(
    table: tl.tensor, first_key: tl.tensor, high: tl.tensor, key_block: tl.constexpr
) -> tl.tensor:
    positions = first_key + tl.arange(0, key_block)
    return tl.load(table + positions // PLACES_PER_BLOCK, positions < high, 0).to(tl.int32)


@triton.jit
def _merge(
    merges: tl.tensor,
    merge_count: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,  # [tokens, width]
    attended: tl.tensor,  # out: [tokens, heads, dim]
    width: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    part_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    """One program adds up a head's parts, in their order, so the sum does not depend on timing."""
    dims = tl.arange(0, dim_block)
    for job in range(tl.program_id(0), tl.load(merge_count) * heads, tl.num_programs(0)):
        merge, head = merges + job // heads * MERGE_WORDS, job % heads
        row, low = tl.load(merge + MERGE_ROW).to(tl.int64), tl.load(merge + FIRST_PART)
        high = low + tl.load(merge + PART_COUNT)
        peak, total = tl.full((), _LOWEST_SCORE, tl.float32), tl.zeros((), tl.float32)
        mixed = tl.zeros((dim_block,), tl.float32)
        for first_part in range(low, high, part_block):
            part = first_part + tl.arange(0, part_block)
            places, written = part * heads + head, (part < high)[:, None] & (dims < dim)[None, :]
            logs = tl.load(log_totals + places, part < high, NOTHING)
            values = tl.load(parts + places[:, None] * dim + dims[None, :], written, 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            mixed = mixed * decay + tl.sum(values * weights[:, None], 0)
            peak, total = new_peak, total * decay + tl.sum(weights)
        sources, log_total = row * width + head * dim + dims, peak + tl.log2(total)
        mixed = _finished(mixed / total, log_total, head, sinks, gates, sources, dims < dim)
        tl.store(attended + (row * heads + head) * dim + dims, mixed, dims < dim)


@triton.jit
def _finished(
    mixed: tl.tensor,
    log_total: tl.tensor,  # of the softmax's denominator, to base 2
    heads: tl.tensor,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,
    sources: tl.tensor,  # where in `gates`
    present: tl.tensor,
) -> tl.tensor:
    if sinks is not None:
        # A sink is one more key, whose value is 0, so it only adds to the denominator.
        mixed /= 1 + tl.exp2(tl.load(sinks + heads) * _LOG2_E - log_total)
    if gates is not None:
        mixed *= tl.sigmoid(tl.load(gates + sources, present, 0.0).to(tl.float32))
    return mixed

"""Paged attention. One kernel serves prefill, in tall tiles, and decode, split along the keys."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, PLACES_PER_BLOCK, POSITION, SLOT, TOKEN_WORDS, Batch
from headrace.backends.cuda.row_kernels import NOTHING, softcapped
from headrace.model.description import Attention

MOST_SPLITS = tl.constexpr(32)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
# Finite, so that a row that has met no key yet makes no NaN.
_LOWEST_SCORE = tl.constexpr(-1e30)
# Two stages each of keys and of values then fit the smallest shared memory of any Ampere card.
_KEY_TILE_BYTES = 16 << 10


@dataclass(frozen=True, slots=True)
class Tiling:
    """What a benchmark may vary. A side of a tile that is None follows the size of a head."""

    decode_keys: int | None = None
    prefill_rows: int | None = None
    prefill_keys: int | None = None
    stages: int = 2
    """The depth of the key loop's pipeline."""
    split_keys: int = 256
    """A decoding sequence that sees no more keys than this is never split."""
    programs_per_processor: int = 4
    """How many programs' worth of shares a step's decode keys are divided into."""

    def __post_init__(self) -> None:
        for name in ("decode_keys", "prefill_rows", "prefill_keys"):
            if (side := getattr(self, name)) is not None and (side < 16 or side & (side - 1)):
                raise ValueError(f"{name} is {side}, but must be a power of two from 16 up")
        for name in ("stages", "split_keys", "programs_per_processor"):
            if (count := getattr(self, name)) < 1:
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
        self._attention, self._tiling = attention, tiling
        self._group = attention.heads // attention.cache.heads
        self._programs = tiling.programs_per_processor * processors
        # No side of a tensor-core product is shorter than 16.
        self._dim_block = max(16, triton.next_power_of_2(attention.cache.head_dim))
        keys = max(16, min(64, _KEY_TILE_BYTES // (self._dim_block * dtype.itemsize)))
        rows = max(16, triton.next_power_of_2(self._group))
        # A tile's rows and keys. On sm_80, tall tiles of wide heads spill with more than 32 keys.
        self._decode_shape = rows, tiling.decode_keys or keys
        self._prefill_shape = (
            max(rows, tiling.prefill_rows or keys),
            tiling.prefill_keys or (keys if self._dim_block < 128 else min(keys, 32)),
        )
        self.tile_tokens: int = self._prefill_shape[0] // self._group
        """Most tokens in a prefill tile, which has a row for each of their heads in a group."""

    def __call__(
        self, batch: Batch, tables: Tensor, projected: Tensor, kv: Tensor, sinks: Tensor | None
    ) -> Tensor:
        attention, width = self._attention, projected.shape[1]
        heads, kv_heads, dim = attention.heads, attention.cache.heads, attention.cache.head_dim
        attended = projected.new_empty(len(projected), heads * dim)
        gates = projected[:, -heads * dim :] if attention.gated else None

        def launch(tiles: Tensor, splits: int, out: Tensor, logs: Tensor | None) -> None:
            rows, keys = self._prefill_shape if logs is None else self._decode_shape
            _attend[len(tiles), kv_heads, splits](
                tiles,
                batch.tokens,
                tables,
                tables.stride(0),
                projected,
                *kv,
                sinks,
                gates,
                out,
                logs,
                attention.window or _NO_WINDOW,
                float(attention.scale),
                float(attention.softcap),
                width,
                kv_heads,
                self._group,
                dim,
                rows,
                keys,
                self._dim_block,
                num_stages=self._tiling.stages,
                # Left to choose, the assembler spills a few registers to fit one more program.
                # At 128, a processor holds the four programs that the splits count on.
                maxnreg=128 if rows == 16 and dim <= 128 else 255,
                **FUSED,
            )

        if batch.prefill_tiles:
            launch(batch.prefill_tiles[self.tile_tokens], 1, attended, None)
        if (tiles := batch.decode_tiles) is not None:
            # By the batch's size and not by its lengths, which a graph cannot know.
            wanted = triton.cdiv(self._programs, len(tiles) * kv_heads)
            useful = triton.cdiv(tables.shape[1] * PLACES_PER_BLOCK.value, self._tiling.split_keys)
            shape = len(tiles), heads, (splits := min(wanted, useful, MOST_SPLITS.value))
            parts = projected.new_empty((*shape, dim), dtype=torch.float32)
            log_totals = parts.new_empty(shape)
            launch(tiles, splits, parts, log_totals)
            _merge[len(tiles), heads](
                tiles,
                parts,
                log_totals,
                gates,
                attended,
                splits,
                width,
                dim,
                self._dim_block,
                **FUSED,
            )
        return attended


@triton.jit
def _attend(
    tiles: tl.tensor,
    tokens: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    projected: tl.tensor,  # [tokens, width], which begin with the queries
    keys: tl.tensor,  # [places, KV heads, dim]
    values: tl.tensor,
    sinks: tl.tensor | None,  # [heads]
    gates: tl.tensor | None,  # a part of `projected`
    out: tl.tensor,  # [tokens, heads, dim], or with `log_totals` [tiles, heads, splits, dim]
    log_totals: tl.tensor | None,  # out: [tiles, heads, splits]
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
    tile, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    first_row, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    if count == 0:
        return
    start = tl.load(tokens + first_row * TOKEN_WORDS + POSITION)
    table = tables + tl.load(tokens + first_row * TOKEN_WORDS + SLOT).to(tl.int64) * table_width
    low = tl.maximum(0, start + 1 - window)
    share = tl.cdiv(start + count - low, tl.num_programs(2) * key_block) * key_block
    low += split * share
    high = tl.minimum(low + share, start + count)

    rows, dims = tl.arange(0, row_block), tl.arange(0, dim_block)[None, :]
    offsets, heads = rows // group, kv_head * group + rows % group
    present = (offsets < tl.where(low < high, count, 0))[:, None] & (dims < dim)
    sources = ((first_row + offsets) * width + heads * dim)[:, None] + dims
    queries = tl.load(projected + sources, present, 0.0)

    peak = tl.full((row_block,), _LOWEST_SCORE, tl.float32)
    total = tl.zeros((row_block,), tl.float32)
    if sinks is not None:
        # A sink is one more key, whose value is 0. Only the first split counts it.
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros((row_block, dim_block), tl.float32)
    for first_key in range(low, high, key_block):
        positions = first_key + tl.arange(0, key_block)
        blocks = tl.load(table + positions // PLACES_PER_BLOCK, positions < high, 0)
        # Widened last, which saves registers.
        places = blocks.to(tl.int32) * PLACES_PER_BLOCK + positions % PLACES_PER_BLOCK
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

    divisor = tl.where(total == 0, 1.0, total)
    if log_totals is None:
        targets = (first_row + offsets) * kv_heads * group + heads
        if gates is not None:
            mixed *= tl.sigmoid(tl.load(gates + sources, present, 0.0).to(tl.float32))
    else:
        targets = (tile * kv_heads * group + heads) * tl.num_programs(2) + split
        log_total = tl.where(low < high, peak + tl.log2(divisor), NOTHING)
        tl.store(log_totals + targets, log_total, offsets < count)
    tl.store(out + targets[:, None] * dim + dims, mixed / divisor[:, None], present)


# Triton would otherwise compile it again for one split, and for a multiple of 16.
@triton.jit(do_not_specialize=["splits"])
def _merge(
    tiles: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    gates: tl.tensor | None,  # [tokens, width]
    attended: tl.tensor,  # out: [tokens, heads, dim]
    splits: tl.tensor,
    width: tl.constexpr,
    dim: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    tile, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if tl.load(tiles + 2 * tile + 1) == 0:
        return
    split, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, dim_block)
    places = (tile * heads + head) * splits + split
    logs = tl.load(log_totals + places, split < splits, NOTHING)
    written = (logs != NOTHING)[:, None] & (dims < dim)[None, :]
    values = tl.load(parts + places[:, None] * dim + dims[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), _LOWEST_SCORE))
    # The heaviest split weighs 1, and padding has none.
    merged = tl.sum(values * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    row = tl.load(tiles + 2 * tile).to(tl.int64)
    if gates is not None:
        own_gates = tl.load(gates + row * width + head * dim + dims, dims < dim, 0.0)
        merged *= tl.sigmoid(own_gates.to(tl.float32))
    tl.store(attended + (row * heads + head) * dim + dims, merged, dims < dim)

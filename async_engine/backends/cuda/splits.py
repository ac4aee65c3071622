"""Divides a step's decode keys among programs, on the device, since a graph cannot know lengths.

A share is a fixed fraction of all the keys that the step's decode tiles see. A sequence with more
than a share is divided into even splits of at most a share, and any other is one split.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.cuda.batch import FUSED, POSITION, SLOT, TOKEN_WORDS

# A split is five int32 words: its token's row and slot, its keys, and whether it has siblings.
SPLIT_ROW, SPLIT_SLOT, LOW, HIGH, IS_PART, SPLIT_WORDS = map(tl.constexpr, range(6))
# A merge is three: a divided sequence's row, its first split, and how many it has.
MERGE_ROW, FIRST_PART, PART_COUNT, MERGE_WORDS = map(tl.constexpr, range(4))


class SplitRule(NamedTuple):
    """Layers with equal rules can use one division."""

    window: int
    shares: int
    smallest_share: int
    key_block: int
    """Only a sequence's last split ends inside a tile of so many keys."""


class Division(NamedTuple):
    """The lists have room for the worst lengths, and their ends are not written."""

    splits: Tensor
    """Those of divided sequences come first, so that the longest work starts first."""
    split_count: Tensor
    merges: Tensor
    merge_count: Tensor
    most_parts: int
    """How many of the splits can have siblings."""


def divide(rule: SplitRule, tiles: Tensor, tokens: Tensor, slots: int, positions: int) -> Division:
    # There are only so many shares, and each divided sequence takes more than one of them.
    most_merges = min(len(tiles), rule.shares)
    most_cuts = min(rule.shares, len(tiles) * ((positions - 1) // rule.smallest_share))
    lists = (
        tiles.new_empty(len(tiles) + most_cuts, SPLIT_WORDS.value),
        tiles.new_empty(1),
        tiles.new_empty(most_merges, MERGE_WORDS.value),
        tiles.new_empty(1),
    )
    # By the slots, so that one compiled kernel serves every batch.
    block = triton.next_power_of_2(max(slots, len(tiles), 128))
    _divide[1,](
        tiles, len(tiles), tokens, *lists, *rule, block, num_warps=min(16, block // 32), **FUSED
    )
    return Division(*lists, most_merges + most_cuts)


@triton.jit(do_not_specialize=["tile_count", "window", "shares", "smallest_share"])
def _divide(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,  # out, as are the next three
    split_count: tl.tensor,
    merges: tl.tensor,
    merge_count: tl.tensor,
    window: tl.tensor,
    shares: tl.tensor,
    smallest_share: tl.tensor,
    key_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    tile = tl.arange(0, block)
    is_used = tl.load(tiles + 2 * tile + 1, tile < tile_count, 0) > 0
    rows = tl.load(tiles + 2 * tile, is_used, 0)
    slots = tl.load(tokens + rows * TOKEN_WORDS + SLOT, is_used, 0)
    ends = tl.load(tokens + rows * TOKEN_WORDS + POSITION, is_used, -1) + 1
    seen = tl.minimum(ends, window)

    share = tl.maximum(tl.cdiv(tl.sum(seen.to(tl.int64)), shares).to(tl.int32), smallest_share)
    counts = tl.cdiv(seen, tl.cdiv(share, key_block) * key_block)
    lengths = tl.cdiv(seen, tl.maximum(counts, 1) * key_block) * key_block
    divided, whole = (counts > 1).to(tl.int32), (counts == 1).to(tl.int32)
    parts = counts * divided
    firsts = tl.where(counts > 1, tl.cumsum(parts), tl.sum(parts) + tl.cumsum(whole)) - counts

    for index in range(tl.max(counts)):
        split, exists = splits + (firsts + index) * SPLIT_WORDS, index < counts
        lows = ends - seen + index * lengths
        tl.store(split + SPLIT_ROW, rows, exists)
        tl.store(split + SPLIT_SLOT, slots, exists)
        tl.store(split + LOW, lows, exists)
        tl.store(split + HIGH, tl.minimum(lows + lengths, ends), exists)
        tl.store(split + IS_PART, divided, exists)
    tl.store(split_count, tl.sum(counts))

    merge = merges + (tl.cumsum(divided) - 1) * MERGE_WORDS
    tl.store(merge + MERGE_ROW, rows, counts > 1)
    tl.store(merge + FIRST_PART, firsts, counts > 1)
    tl.store(merge + PART_COUNT, counts, counts > 1)
    tl.store(merge_count, tl.sum(divided))

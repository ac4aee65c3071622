"""A step's inputs as the kernels read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.sampler.rows import Int32Array
from headrace.sampler.triton.slots import Upload
from headrace.scheduling.step import Span

# A token is three int32 words.
TOKEN_ID, POSITION, SLOT, TOKEN_WORDS = map(tl.constexpr, range(4))
PADDING = (0, -1, 0)
"""Fills a graph's spare rows. With a negative position, a token neither reads nor writes KV."""
PLACES_PER_BLOCK = tl.constexpr(BLOCK_SIZE)
FUSED = {"enable_fp_fusion": True}
"""For every launch, as Triton's default for fusing multiplies and adds differs by version."""


class Batch(NamedTuple):
    tokens: Tensor
    decode_tiles: Tensor | None
    """A tile is neighbouring tokens of one sequence: its first row, and how many. Here, one."""
    prefill_tiles: Tensor | None
    logit_rows: Tensor | None
    """None is all of them."""


def pack_tokens(spans: Sequence[Span], padding: int = 0) -> Int32Array:
    words: list[int] = []
    for slot, start, token_ids, _ in spans:
        for position, token_id in enumerate(token_ids, start):
            words += (token_id, position, slot)
    words += PADDING * padding
    return np.array(words, np.int32).reshape(-1, len(PADDING))


def pack_batch(
    spans: Sequence[Span], logit_rows: Sequence[int], tile_tokens: int, upload: Upload
) -> Batch:
    decode: list[tuple[int, int]] = []
    prefill: list[tuple[int, int]] = []
    end = 0
    for span in spans:
        first, end = end, end + len(span.token_ids)
        tiles = decode if end - first == 1 else prefill
        tiles += ((row, min(tile_tokens, end - row)) for row in range(first, end, tile_tokens))
    return Batch(
        upload(pack_tokens(spans)),
        upload(np.array(decode, np.int32)) if decode else None,
        # Later tiles see more keys. Starting with them shortens the tail.
        upload(np.array(prefill[::-1], np.int32)) if prefill else None,
        # One row is computed even if none is wanted, so that no launch is ever empty.
        upload(np.array(logit_rows or (0,), np.int32)),
    )


class BlockTables:
    """Each slot's KV blocks, kept on the device. A step sends only what has changed."""

    def __init__(self, slots: int, positions: int, device: torch.device, upload: Upload) -> None:
        self.blocks = torch.zeros(slots, blocks_for(positions), dtype=torch.int64, device=device)
        self._sent: list[tuple[int, ...]] = [()] * slots
        self._upload = upload

    def update(self, spans: Sequence[Span]) -> None:
        places: list[int] = []
        numbers: list[int] = []
        width = self.blocks.shape[1]
        for slot, _, _, blocks in spans:
            if blocks is not (sent := self._sent[slot]):
                kept = len(sent) if blocks[: len(sent)] == sent else 0
                places += range(slot * width + kept, slot * width + len(blocks))
                numbers += blocks[kept:]
                self._sent[slot] = blocks
        if places:
            changes = self._upload(np.array([places, numbers], np.int64))
            self.blocks.view(-1).scatter_(0, changes[0], changes[1])

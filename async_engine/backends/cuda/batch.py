"""A step's inputs as the kernels read them."""

from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.sampler.rows import Int32Array
from headrace.sampler.triton.slots import Upload
from headrace.scheduling.step import Spans, Step

# A token is five int32 words. The last two name a snapshot or are -1. Only a span's first restores.
TOKEN_ID, POSITION, SLOT, RESTORE, SAVE, TOKEN_WORDS = map(tl.constexpr, range(6))
PADDING = (0, -1, 0, -1, -1)
"""Fills a graph's spare rows. With a negative position, a token touches no KV, state or expert."""
PLACES_PER_BLOCK = tl.constexpr(BLOCK_SIZE)
FUSED = {"enable_fp_fusion": True}
"""For every launch, as Triton's default for fusing multiplies and adds differs by version."""


class Batch(NamedTuple):
    tokens: Tensor
    decode_tiles: Tensor | None
    """A tile is neighbouring tokens of one sequence: its first row, and how many. Here, one."""
    prefill_tiles: dict[int, Tensor]
    """By the most tokens in a tile, which layers choose. Empty if the step only decodes."""
    spans: Tensor | None
    """Each whole span as one tile, if the model has recurrent layers."""
    logit_rows: Tensor | None
    """None is all of them."""


def pack_tokens(step: Step, padding: int = 0) -> Int32Array:
    restores = dict(step.restores)
    words: list[int] = []
    for slot, start, token_ids, _ in step.spans:
        restore = restores.get(slot, -1)
        for position, token_id in enumerate(token_ids, start):
            words += (token_id, position, slot, restore, -1)
    words += PADDING * padding
    tokens = np.array(words, np.int32).reshape(-1, len(PADDING))
    for token, snapshot in step.saves:
        tokens[token, SAVE.value] = snapshot
    return tokens


def pack_batch(
    step: Step, tile_sizes: Collection[int], is_recurrent: bool, upload: Upload
) -> Batch:
    lengths = [len(span.token_ids) for span in step.spans]
    spans = list(zip(accumulate(lengths, initial=0), lengths, strict=False))
    decode = [span for span in spans if span[1] == 1]

    def prefill(size: int) -> Int32Array:
        tiles = [
            (first + done, min(size, length - done))
            for first, length in spans
            if length > 1
            for done in range(0, length, size)
        ]
        # Later tiles see more keys. Starting with them shortens the tail.
        return np.array(tiles[::-1], np.int32)

    return Batch(
        upload(pack_tokens(step)),
        upload(np.array(decode, np.int32)) if decode else None,
        {size: upload(prefill(size)) for size in tile_sizes if len(decode) < len(spans)},
        upload(np.array(spans, np.int32)) if is_recurrent else None,
        # One row is computed even if none is wanted, so that no launch is ever empty.
        upload(np.array(step.logit_tokens.tolist() or (0,), np.int32)),
    )


class BlockTables:
    """Each slot's KV blocks, kept on the device. A step sends only what has changed."""

    def __init__(self, slots: int, positions: int, device: torch.device, upload: Upload) -> None:
        self.blocks = torch.zeros(slots, blocks_for(positions), dtype=torch.int64, device=device)
        self._sent: list[tuple[int, ...]] = [()] * slots
        self._upload = upload

    def update(self, spans: Spans) -> None:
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

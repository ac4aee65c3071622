"""Launches the kernels: four for a step, and two more if any row wants logprobs."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from headrace.sampler.rows import NO_LOGPROBS, RECORD_WORDS, Masks, Row, SlotSetup, pack_rows
from headrace.sampler.triton import layout as at
from headrace.sampler.triton.adjust import adjust_tiles
from headrace.sampler.triton.draw import bound_rows, settle_rows, sweep_tiles
from headrace.sampler.triton.score import LEADERS, SUMMARY_WORDS, score_rows, score_tiles
from headrace.sampler.triton.slots import SlotStates, Upload

# Unfused, a multiply and an add round as they do in the other samplers.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class TritonSampler:
    """Nothing here waits for the device, and no launch depends on a value that only it knows."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device, upload: Upload) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._upload = upload
        self._vocab = vocab_size
        self._tiles: int = triton.cdiv(vocab_size, at.TILE.value)
        self._padded: int = self._tiles * at.TILE.value
        self._states = SlotStates(slots, self._padded, device, upload)
        self._new_setups: dict[int, SlotSetup] = {}

    def set_up(self, setup: SlotSetup) -> None:
        self._new_setups[setup.slot] = setup

    def sample(self, logits: Tensor, rows: Sequence[Row], masks: Masks | None = None) -> Tensor:
        """`logits` is [rows, at least vocab_size]. Returns one record for each row."""
        if self._new_setups:
            self._states.replace(self._new_setups.values())
            self._new_setups.clear()
        count, vocab, tiles, padded = len(rows), self._vocab, self._tiles, self._padded

        def per_row(dtype: torch.dtype, *shape: int) -> Tensor:
            return logits.new_empty((count, *shape), dtype=dtype)

        records = per_row(torch.int32, RECORD_WORDS)
        if not rows:
            return records
        asked, states = self._upload(pack_rows(rows, masks)), self._states.words
        # With no masks no row points at one, so any int32 tensor will do.
        bits = self._upload(masks.bits) if masks and masks.rows else asked
        adjusted = per_row(torch.float32, padded)
        peaks = per_row(torch.float32, padded // at.CHUNK.value)
        bounds = per_row(torch.float32, at.BOUND_WORDS.value)
        tallies = per_row(torch.int64, at.TALLY_WORDS.value)
        listed = per_row(torch.float32, padded), per_row(torch.int32, padded)
        raw = logits, logits.stride(0)

        adjust_tiles[count, tiles](
            *raw, asked, states, bits, adjusted, peaks, vocab, padded, **_OPTIONS
        )
        bound_rows[count,](asked, states, peaks, bounds, tallies, padded, **_OPTIONS)
        sweep_tiles[count, tiles](
            asked, states, adjusted, peaks, bounds, tallies, *listed, padded, **_OPTIONS
        )
        settle_rows[count,](
            asked,
            states,
            bounds,
            tallies,
            *listed,
            records,
            self.last_tokens,
            padded,
            maxnreg=128,
            **_OPTIONS,
        )
        if any(row.alternatives != NO_LOGPROBS for row in rows):
            summaries = per_row(torch.float32, tiles, SUMMARY_WORDS.value)
            shares = summaries, per_row(torch.int64, tiles, LEADERS.value)
            score_tiles[count, tiles](
                *raw, asked, states, adjusted, bounds, records, *shares, vocab, padded, **_OPTIONS
            )
            score_rows[count,](
                asked, *shares, records, tiles, triton.next_power_of_2(tiles), **_OPTIONS
            )
        return records

"""Launches the kernels: six for a step, and two more if any row wants logprobs."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from headrace.sampler.rows import NO_LOGPROBS, RECORD_WORDS, Masks, Row, SlotSetup, pack_rows
from headrace.sampler.triton import layout as at
from headrace.sampler.triton.adjust import adjust_tiles
from headrace.sampler.triton.draw import bound_rows, settle_rows, sweep_tiles
from headrace.sampler.triton.score import LEADERS, SUMMARY_WORDS, score_rows, score_tiles
from headrace.sampler.triton.slots import SlotStates
from headrace.sampler.triton.weigh import BINS, DIGITS, weigh_parts

# Unfused, a multiply and an add round as they do in the other samplers.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# Enough to fill a GPU, and few enough to cost little in a step where no row is weighed.
_WEIGHING_PROGRAMS = 2048


class UploadInto(Protocol):
    def __call__(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copies an array to the device without waiting for it."""


class TritonSampler:
    """Nothing here waits for the device, and no launch depends on a value that only it knows.

    All working memory is allocated here, for calls of up to `slots` rows. So the records that a
    call returns last only until the next call's kernels run.
    """

    def __init__(
        self, slots: int, vocab_size: int, device: torch.device, upload: UploadInto
    ) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._upload = upload
        self._slots, self._vocab = slots, vocab_size
        self._tiles: int = triton.cdiv(vocab_size, at.TILE.value)
        self._padded: int = self._tiles * at.TILE.value
        self._states = SlotStates(slots, self._padded, device, upload)
        self._new_setups: dict[int, SlotSetup] = {}

        def per_row(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(slots, *shape, dtype=dtype, device=device)

        self._masks = per_row(torch.int32, triton.cdiv(vocab_size, 32))
        self._adjusted = per_row(torch.float32, self._padded)
        self._peaks = per_row(torch.float32, self._padded // at.CHUNK.value)
        self._bounds = per_row(torch.float32, at.BOUND_WORDS.value)
        self._tallies = per_row(torch.int64, at.TALLY_WORDS.value)
        self._histograms = per_row(torch.int64, DIGITS.value, BINS.value)
        self._listed = per_row(torch.float32, at.LIST.value), per_row(torch.int32, at.LIST.value)
        self._summaries = per_row(torch.float32, self._tiles, SUMMARY_WORDS.value)
        self._leaders = per_row(torch.int64, self._tiles, LEADERS.value)
        self._records = per_row(torch.int32, RECORD_WORDS)

    def set_up(self, setup: SlotSetup) -> None:
        """Takes effect at the next `sample` or `apply_setups`."""
        self._new_setups[setup.slot] = setup

    def apply_setups(self) -> None:
        """This uploads, so a graph cannot hold it."""
        self._states.replace(self._new_setups.values())
        self._new_setups.clear()

    def sample(self, logits: Tensor, rows: Sequence[Row], masks: Masks | None = None) -> Tensor:
        """`logits` is [rows, at least vocab_size]. Returns one record for each row."""
        self.apply_setups()
        if not rows:
            return self._records[:0]
        self._check_room(len(rows))
        if masks and len(masks.bits):
            self._upload(masks.bits, self._masks[: len(masks.bits)])
        packed = pack_rows(rows, masks)
        asked = self._upload(packed)
        records = self.draw(logits, asked)
        if packed[:, at.ALTERNATIVES.value].max() != NO_LOGPROBS:
            self._score(logits, asked)
        return records

    def draw(self, logits: Tensor, asked: Tensor) -> Tensor:
        """Only launches, and always the same kernels, so a graph can hold it. Gives no logprobs.

        `asked` is what `pack_rows` writes, on the device. Any of its rows may be `PADDING_ROW`.
        """
        count, tiles, padded = len(asked), self._tiles, self._padded
        self._check_room(count)
        rows, raw = (asked, self._states.words), (logits, logits.stride(0))
        adjusted, found = (self._adjusted, self._peaks), (self._bounds, self._tallies)

        adjust_tiles[count, tiles](
            *raw, *rows, self._masks, *adjusted, self._vocab, padded, **_OPTIONS
        )
        bound_rows[count,](*rows, self._peaks, *found, self._histograms, padded, **_OPTIONS)
        parts = min(tiles, -(-_WEIGHING_PROGRAMS // count))
        for digit in range(DIGITS.value):
            weigh_parts[count, parts](
                *rows, *adjusted, *found, self._histograms, padded, digit, **_OPTIONS
            )
        # Most of its programs leave at once, and with few registers more of them run together.
        sweep_tiles[count, tiles](
            *rows, *adjusted, *found, *self._listed, padded, maxnreg=80, **_OPTIONS
        )
        candidates, results = (*found, *self._listed), (self._records, self.last_tokens)
        settle_rows[count,](
            *rows, self._adjusted, *candidates, *results, padded, maxnreg=128, **_OPTIONS
        )
        return self._records[:count]

    def _score(self, logits: Tensor, asked: Tensor) -> None:
        count, tiles = len(asked), self._tiles
        rows, raw = (asked, self._states.words), (logits, logits.stride(0))
        drawn = self._adjusted, self._bounds, self._records
        shares = self._summaries, self._leaders
        score_tiles[count, tiles](
            *raw, *rows, *drawn, *shares, self._vocab, self._padded, **_OPTIONS
        )
        score_rows[count,](
            asked, *shares, self._records, tiles, triton.next_power_of_2(tiles), **_OPTIONS
        )

    def _check_room(self, rows: int) -> None:
        if rows > self._slots:
            raise ValueError(f"the call has {rows} rows but the sampler has room for {self._slots}")

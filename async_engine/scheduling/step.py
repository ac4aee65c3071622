"""What the scheduler asks of the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.sampler.grammar import Constraint
from headrace.sampler.rows import Int32Array, Row, Rows, SlotSetup

FED_BACK = -1
"""Stands for the token that a slot drew last, which so far only the device knows."""


class Span(NamedTuple):
    """Neighbouring tokens of one sequence to compute."""

    slot: int
    start: int
    token_ids: tuple[int, ...]
    """Only the last can be FED_BACK."""
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Spans:
    """A step's spans as columns, which a device can stage without looking at each."""

    slots: Int32Array
    starts: Int32Array
    lengths: Int32Array
    token_ids: Int32Array
    """Of all spans, joined."""
    blocks: list[tuple[int, ...]]
    """While a slot's blocks stay the same, every step holds the very same tuple."""

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        extents = [(span.slot, span.start, len(span.token_ids)) for span in spans]
        slots, starts, lengths = np.array(extents, np.int32).reshape(-1, 3).T
        token_ids = np.array([token for span in spans for token in span.token_ids], np.int32)
        return cls(slots, starts, lengths, token_ids, [span.blocks for span in spans])

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[Span]:
        token_ids, end = self.token_ids.tolist(), 0
        columns = self.slots.tolist(), self.starts.tolist(), self.lengths.tolist(), self.blocks
        for slot, start, length, blocks in zip(*columns, strict=True):
            yield Span(slot, start, tuple(token_ids[end : (end := end + length)]), blocks)


class Restore(NamedTuple):
    """The slot's span starts from this snapshot, and not from the slot's own recurrent state."""

    slot: int
    snapshot: int


class Save(NamedTuple):
    """The recurrent state after this token, the last of a block, is copied to the snapshot."""

    token: int
    """Counted through all spans."""
    snapshot: int


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    spans: Spans
    logit_tokens: Int32Array
    """The tokens whose logits are wanted, counted through all spans, in ascending order."""
    rows: Rows
    """What to do with each of those."""
    setups: tuple[SlotSetup, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    """Rows whose masks can be made only once all earlier steps are committed."""
    restores: tuple[Restore, ...] = ()
    """A span that starts at position 0 needs none: it starts from an empty state."""
    saves: tuple[Save, ...] = ()
    """In ascending order. No two name one snapshot, and none names one that the step restores."""

    @classmethod
    def of(
        cls,
        spans: Sequence[Span],
        logit_tokens: Sequence[int],
        rows: Sequence[Row],
        setups: Sequence[SlotSetup] = (),
        constraints: Sequence[Constraint] = (),
        restores: Sequence[Restore] = (),
        saves: Sequence[Save] = (),
    ) -> "Step":
        columns = Spans.of(spans), np.array(logit_tokens, np.int32), Rows.of(rows)
        return cls(*columns, tuple(setups), tuple(constraints), tuple(restores), tuple(saves))

    @property
    def token_count(self) -> int:
        return len(self.spans.token_ids)

    def followed_by(self, other: "Step") -> "Step":
        """With the spans and rows of another step at its end. That one must have nothing else."""
        own, more = self.spans, other.spans
        spans = Spans(
            np.concatenate((own.slots, more.slots)),
            np.concatenate((own.starts, more.starts)),
            np.concatenate((own.lengths, more.lengths)),
            np.concatenate((own.token_ids, more.token_ids)),
            own.blocks + more.blocks,
        )
        logit_tokens = np.concatenate((self.logit_tokens, other.logit_tokens + self.token_count))
        rows = Rows(np.concatenate((self.rows.words, other.rows.words)))
        return Step(
            spans, logit_tokens, rows, self.setups, self.constraints, self.restores, self.saves
        )

"""The messages that pass between the scheduler, the device and the output stage."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace.sampler.grammar import Constraint
from headrace.sampler.rows import Row, Scores, SlotSetup

FED_BACK = -1
"""Stands for the token that a slot drew last, which so far only the device knows."""

End = Literal["stop", "complete", "length", "error"]
"""`stop` is a stop token, which is not shown. `complete` is the last token of a grammar."""


class Span(NamedTuple):
    """Neighbouring tokens of one sequence to compute."""

    slot: int
    start: int
    token_ids: tuple[int, ...]
    """Only the last can be FED_BACK."""
    blocks: tuple[int, ...]


class Restore(NamedTuple):
    """The slot's span starts from this snapshot, and not from the slot's own recurrent state."""

    slot: int
    snapshot: int


class Save(NamedTuple):
    """The recurrent state after this token, the last of a block, is copied to the snapshot."""

    token: int
    """Counted through all spans."""
    snapshot: int


@dataclass(frozen=True, slots=True)
class Step:
    spans: tuple[Span, ...]
    logit_tokens: tuple[int, ...]
    """The tokens whose logits are wanted, counted through all spans, in ascending order."""
    rows: tuple[Row, ...]
    """What to do with each of those."""
    setups: tuple[SlotSetup, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    """Rows whose masks can be made only once all earlier steps are committed."""
    restores: tuple[Restore, ...] = ()
    """A span that starts at position 0 needs none: it starts from an empty state."""
    saves: tuple[Save, ...] = ()
    """In ascending order. No two name one snapshot, and none names one that the step restores."""

    @property
    def token_count(self) -> int:
        return sum([len(span.token_ids) for span in self.spans])


class StepOutput(NamedTuple):
    """What one sequence gained in one step."""

    key: int
    token_id: int | None
    scores: Scores | None
    prompt_scores: tuple[Scores, ...]
    end: End | None

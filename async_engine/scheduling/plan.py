"""Building one step within its budget, and reading its results back."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.sampler.grammar import Constraint
from headrace.sampler.rows import DRAW, Row, Samples, Scores, SlotSetup
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.step import FED_BACK, End, Restore, Save, Span, Step, StepOutput

_NO_ROWS = range(0)


class PlannedSpan(NamedTuple):
    """One seat's part of a step, as the scheduler remembers it until the results come."""

    seat: Seat
    end: int
    """Where its tokens end, the draft left out."""
    scored_rows: range
    drawn_row: int | None
    draft: Sequence[int] = ()
    """Each of these has a row too, after the drawn one."""


class Plan:
    def __init__(self, max_tokens: int, max_rows: int, prefill_tokens: int) -> None:
        self.planned_spans: list[PlannedSpan] = []
        self.prefill_tokens = prefill_tokens
        """What is left for seats that have more than one token to compute."""
        self.room = min(max_tokens, max_rows)
        """How many more tokens fit, if each has a row."""
        self._max_tokens = max_tokens
        self._max_rows = max_rows
        self._tokens = 0
        self._spans: list[Span] = []
        self._logit_tokens: list[int] = []
        self._rows: list[Row] = []
        self._setups: list[SlotSetup] = []
        self._constraints: list[Constraint] = []
        self._restores: list[Restore] = []
        self._saves: list[Save] = []

    def add(self, seat: Seat, unplanned: int, draft: Sequence[int] = ()) -> None:
        """Take as many of the seat's unplanned tokens as fit. There must be room for one."""
        sequence, start, count = seat.sequence, seat.planned, unplanned
        rows, first_token = self._rows, self._tokens
        if count > 1:
            room = self.room if sequence.owes_scores else self._max_tokens - first_token
            count = min(count, room, self.prefill_tokens)
            self.prefill_tokens -= count
        end = start + count
        # With a draw in flight, everything before that token is planned.
        token_ids = (FED_BACK,) if seat.draws_in_flight else (*sequence.tokens[start:end], *draft)
        self._spans.append(Span(seat.slot, start, token_ids, seat.blocks))

        scored_rows = self._score(seat, start, end) if start < sequence.prompt_length else _NO_ROWS
        drawn_row = None
        if count == unplanned and sequence.max_tokens:
            drawn_row = len(rows)
            too_short = end - sequence.prompt_length < sequence.min_tokens
            if sequence.grammar:
                # A grammar outranks `min_tokens`, so its mask takes over the ban on stop tokens.
                unwanted = sequence.settings.stop_token_ids if too_short else ()
                self._constraints.append(Constraint(drawn_row, sequence.grammar, unwanted))
                too_short = False
            for ahead in range(len(draft) + 1):
                self._logit_tokens.append(first_token + count - 1 + ahead)
                rows.append(Row(seat.slot, end + ahead, DRAW, sequence.logprobs, too_short))
            seat.draws_in_flight += 1
        self.planned_spans.append(PlannedSpan(seat, end, scored_rows, drawn_row, draft))

        if not seat.set_up:
            self._setups.append(_setup_for(seat))
            seat.set_up = True
        self._tokens += len(token_ids)
        self.room = min(self._max_tokens - self._tokens, self._max_rows - len(rows))
        seat.planned = end
        seat.steps_in_flight += 1

    @property
    def last_added(self) -> tuple[Seat, int]:
        """The seat of the last span, and the position at which that span starts."""
        return self.planned_spans[-1].seat, self._spans[-1].start

    def restore(self, snapshot: int) -> None:
        """Start the last span from this snapshot."""
        self._restores.append(Restore(self._spans[-1].slot, snapshot))

    def save(self, length: int, snapshot: int) -> None:
        """Copy the state that the last span's sequence has after `length` tokens."""
        following = self.planned_spans[-1].end - length
        self._saves.append(Save(self._tokens - following - 1, snapshot))

    def step(self) -> Step:
        return Step.of(
            tuple(self._spans),
            tuple(self._logit_tokens),
            tuple(self._rows),
            tuple(self._setups),
            tuple(self._constraints),
            tuple(self._restores),
            tuple(sorted(self._saves)),
        )

    def _score(self, seat: Seat, start: int, end: int) -> range:
        """Add a row for each prompt token whose logprob these tokens yield, and is still owed."""
        sequence, first_row = seat.sequence, len(self._rows)
        first_scored = max(start + 1, sequence.next_scored)
        for position in range(first_scored, min(end + 1, sequence.prompt_length)):
            self._logit_tokens.append(self._tokens + position - 1 - start)
            target = sequence.tokens[position]
            self._rows.append(Row(seat.slot, position, target, sequence.prompt_logprobs))
        return range(first_row, len(self._rows))


def settle(planned: PlannedSpan, samples: Samples) -> list[StepOutput]:
    """Apply a step's results to the span's sequence, and say what it gained."""
    seat, computed, scored_rows, row, draft = planned
    sequence = seat.sequence
    prompt_scores: tuple[Scores, ...] = ()
    if scored_rows:
        if not samples.failed.isdisjoint(scored_rows):
            return [StepOutput(sequence.key, None, None, (), "error")]
        prompt_scores = tuple([samples.scores[scored] for scored in scored_rows])
        sequence.next_scored += len(prompt_scores)
    if row is None:
        if computed == sequence.max_length:
            return [StepOutput(sequence.key, None, None, prompt_scores, "length")]
        return [StepOutput(sequence.key, None, None, prompt_scores, None)] if prompt_scores else []

    seat.draws_in_flight -= 1
    outputs = [_take_token(sequence, samples, row, prompt_scores)]
    if draft:
        # A guess that equals the token drawn was the right input for the next row.
        for guess in draft:
            if outputs[-1].end or outputs[-1].token_id != guess:
                break
            outputs.append(_take_token(sequence, samples, row + len(outputs), ()))
        seat.planned += len(outputs) - 1
        sequence.drafter.learn(len(draft), len(outputs) - 1)
    return outputs


def _take_token(
    sequence: TokenSequence, samples: Samples, row: int, prompt_scores: tuple[Scores, ...]
) -> StepOutput:
    if row in samples.failed:
        return StepOutput(sequence.key, None, None, (), "error")
    token_id = samples.token_ids[row]
    sequence.tokens.append(token_id)
    if grammar := sequence.grammar:
        try:
            grammar.advance(token_id)
        except Exception as error:  # This runs in a stage that all requests share.
            grammar.error = repr(error)
    end: End | None = None
    if token_id in sequence.settings.stop_token_ids:
        end = "stop"
    elif grammar and (grammar.error or grammar.is_complete):
        end = "error" if grammar.error else "complete"
    elif len(sequence.tokens) == sequence.max_length:
        end = "length"
    return StepOutput(sequence.key, token_id, samples.scores.get(row), prompt_scores, end)


def _setup_for(seat: Seat) -> SlotSetup:
    sequence = seat.sequence
    history = tuple(sequence.tokens) if sequence.settings.has_penalties else ()
    split = sequence.prompt_length
    return SlotSetup(seat.slot, sequence.settings, history[:split], history[split:])

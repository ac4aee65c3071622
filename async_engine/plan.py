"""Building one step within its budget, and reading its results back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.sampler.grammar import Constraint, Grammar
from headrace.sampler.rows import Row, Samples, Scores, SlotSetup
from headrace.sequence import Seat, TokenSequence
from headrace.step import FED_BACK, Chunk, End, Span, Step


class Share(NamedTuple):
    """One seat's part of a step."""

    seat: Seat
    end: int
    """Where its tokens end, the draft left out."""
    scored_rows: range
    drawn_row: int | None
    draft: Sequence[int] = ()
    """Each of these has a row too, after the drawn one."""


class Plan:
    def __init__(self, max_tokens: int, max_rows: int, prefill_tokens: int) -> None:
        self.shares: list[Share] = []
        self.prefill_tokens = prefill_tokens
        """What is left for seats that have more than one token to compute."""
        self._max_tokens = max_tokens
        self._max_rows = max_rows
        self._tokens = 0
        self._spans: list[Span] = []
        self._logit_tokens: list[int] = []
        self._rows: list[Row] = []
        self._setups: list[SlotSetup] = []
        self._constraints: list[Constraint] = []

    @property
    def room(self) -> int:
        """How many more tokens fit, if each has a row."""
        return min(self._max_tokens - self._tokens, self._max_rows - len(self._rows))

    def add(self, seat: Seat, draft: Sequence[int] = ()) -> None:
        """Take as many of the seat's unplanned tokens as fit. There must be room for one."""
        sequence, start, count = seat.sequence, seat.planned, seat.unplanned
        if count > 1:
            room = self.room if sequence.owes_scores else self._max_tokens - self._tokens
            count = min(count, room, self.prefill_tokens)
            self.prefill_tokens -= count
        end = start + count
        token_ids = tuple(sequence.tokens[start:end])
        if len(token_ids) < count:
            token_ids += (FED_BACK,)
        self._spans.append(Span(seat.slot, start, (*token_ids, *draft), seat.blocks))

        first_row, drawn_row = len(self._rows), None
        for row in _rows_for(seat, start, end):
            self._logit_tokens.append(self._tokens + row.position - 1 - start)
            self._rows.append(row)
        if end == seat.length < sequence.max_length:
            drawn_row = len(self._rows) - 1
            seat.draws_in_flight += 1
            if sequence.grammar:
                self._constrain(drawn_row, sequence.grammar, sequence.settings.stop_token_ids)
        scored_rows = range(first_row, len(self._rows) if drawn_row is None else drawn_row)
        self.shares.append(Share(seat, end, scored_rows, drawn_row, draft))
        for ahead in range(1, len(draft) + 1):
            self._logit_tokens.append(self._tokens + ahead)
            self._rows.append(Row(seat.slot, end + ahead, alternatives=sequence.logprobs))

        if not seat.set_up:
            self._setups.append(_setup_for(seat))
            seat.set_up = True
        self._tokens += count + len(draft)
        seat.planned = end
        seat.steps_in_flight += 1

    def step(self) -> Step:
        return Step(
            tuple(self._spans),
            tuple(self._logit_tokens),
            tuple(self._rows),
            tuple(self._setups),
            tuple(self._constraints),
        )

    def _constrain(self, index: int, grammar: Grammar, stop_token_ids: frozenset[int]) -> None:
        """A grammar outranks `min_tokens`, so its mask takes over the ban on stop tokens."""
        row = self._rows[index]
        unwanted = stop_token_ids if row.ban_stop_tokens else ()
        self._constraints.append(Constraint(index, grammar, unwanted))
        self._rows[index] = row._replace(ban_stop_tokens=False)


def settle(share: Share, samples: Samples) -> list[Chunk]:
    """Apply a step's results to the share's sequence, and say what it gained."""
    seat, computed, scored_rows, row, draft = share
    sequence = seat.sequence
    prompt_scores: tuple[Scores, ...] = ()
    if scored_rows:
        if not samples.failed.isdisjoint(scored_rows):
            return [Chunk(sequence.key, None, None, (), "error")]
        prompt_scores = tuple([samples.scores[scored] for scored in scored_rows])
        sequence.next_scored += len(prompt_scores)
    if row is None:
        if computed == sequence.max_length:
            return [Chunk(sequence.key, None, None, prompt_scores, "length")]
        return [Chunk(sequence.key, None, None, prompt_scores, None)] if prompt_scores else []

    seat.draws_in_flight -= 1
    chunks = [_take_token(sequence, samples, row, prompt_scores)]
    if draft:
        # A guess that equals the token drawn was the right input for the next row.
        for guess in draft:
            if chunks[-1].end or chunks[-1].token_id != guess:
                break
            chunks.append(_take_token(sequence, samples, row + len(chunks), ()))
        seat.planned += len(chunks) - 1
        sequence.drafter.learn(len(draft), len(chunks) - 1)
    return chunks


def _take_token(
    sequence: TokenSequence, samples: Samples, row: int, prompt_scores: tuple[Scores, ...]
) -> Chunk:
    if row in samples.failed:
        return Chunk(sequence.key, None, None, (), "error")
    token_id = samples.token_ids[row]
    sequence.tokens.append(token_id)
    if grammar := sequence.grammar:
        grammar.advance(token_id)
    end: End | None = None
    if token_id in sequence.settings.stop_token_ids:
        end = "stop"
    elif grammar and (grammar.error or grammar.is_complete):
        end = "error" if grammar.error else "complete"
    elif len(sequence.tokens) == sequence.max_length:
        end = "length"
    return Chunk(sequence.key, token_id, samples.scores.get(row), prompt_scores, end)


def _rows_for(seat: Seat, start: int, end: int) -> Iterator[Row]:
    sequence = seat.sequence
    first_scored = max(start + 1, sequence.next_scored)
    for position in range(first_scored, min(end + 1, sequence.prompt_length)):
        yield Row(seat.slot, position, sequence.tokens[position], sequence.prompt_logprobs)
    if end == seat.length < sequence.max_length:
        too_short = end - sequence.prompt_length < sequence.min_tokens
        yield Row(seat.slot, end, alternatives=sequence.logprobs, ban_stop_tokens=too_short)


def _setup_for(seat: Seat) -> SlotSetup:
    sequence = seat.sequence
    history = tuple(sequence.tokens) if sequence.settings.has_penalties else ()
    split = sequence.prompt_length
    return SlotSetup(seat.slot, sequence.settings, history[:split], history[split:])

"""Plans and settles most of a busy step without looking at its sequences one by one.

A seat is *steady* while its next step is its last one, one position on. What a step needs of such
seats is kept in columns, which are copied and gone through by C loops alone.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.sampler.rows import DRAW, POSITION, ROW_FIELDS, SLOT, Int32Array, Rows, Samples
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.step import FED_BACK, Spans, Step


class SteadyPart(NamedTuple):
    """The steady seats of one step, which have its last spans and rows."""

    step: Step
    """Of these alone. Each computes the token that it drew last, and draws one."""
    filled_blocks: list[tuple[Seat, int]]
    """The seats whose span ends with a block, and where it ends."""
    seats: list[Seat]
    sequences: list[TokenSequence]
    tokens: list[list[int]]
    stop_token_ids: list[frozenset[int]]

    def settle(self, samples: Samples, vacated: Collection[Seat]) -> list[tuple[Seat, int, int]]:
        """Append the tokens that change nothing else. Call this once.

        Returns the other seats, each with the end of its span and its row.
        """
        indexes, first_row = range(len(self.seats)), len(samples.token_ids) - len(self.seats)
        token_ids = samples.token_ids[first_row:]
        eventful = {*compress(indexes, map(frozenset.__contains__, self.stop_token_ids, token_ids))}
        if vacated:
            eventful.update(compress(indexes, map(vacated.__contains__, self.seats)))
        for row in (*samples.failed, *samples.scores):
            if row >= first_row:
                eventful.add(row - first_row)
        others = []
        for index in sorted(eventful):
            self.tokens[index] = []
            end = self.step.rows.words.item(index, POSITION)
            others.append((self.seats[index], end, first_row + index))
        deque(map(list.append, self.tokens, token_ids), maxlen=0)
        return others


class SteadySeats:
    """Every step takes all of these, so one count of steps says how far each has come.

    A seat's own `planned` stands still meanwhile.
    """

    def __init__(self, slots: int) -> None:
        self._steps = 0
        self._index: dict[Seat, int] = {}
        self._columns: tuple[list[Any], ...] = ([], [], [], [], [], [])
        self._seats, *self._settled_by, self._blocks, self._last_steps = self._columns
        self._last_rows: Int32Array = np.zeros((slots, ROW_FIELDS), np.int32)
        self._constants = np.array([[1] * slots, [FED_BACK] * slots, range(slots)], np.int32)
        self._leaving: defaultdict[int, dict[Seat, None]] = defaultdict(dict)
        """By the count of steps at which they must."""
        self._leads: list[dict[Seat, int]] = [{} for _ in range(BLOCK_SIZE)]
        """Each seat's position less the count of steps, by that modulo the size of a block."""

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, seat: Seat) -> bool:
        return seat in self._index

    def __iter__(self) -> Iterator[Seat]:
        return iter(self._seats)

    def join(self, seat: Seat, until: int) -> None:
        """The seat is steady until `seat.planned` would be `until`."""
        index = self._index[seat] = len(self._seats)
        sequence, lead = seat.sequence, seat.planned - self._steps
        stops = sequence.settings.stop_token_ids
        values = seat, sequence, sequence.tokens, stops, seat.blocks, until - lead
        for column, value in zip(self._columns, values, strict=True):
            column.append(value)
        too_short = sequence.is_too_short(seat.planned + 1)
        self._last_rows[index] = seat.slot, seat.planned, DRAW, sequence.logprobs, too_short
        self._leaving[until - lead][seat] = None
        self._leads[lead % BLOCK_SIZE][seat] = lead

    def leave(self, seat: Seat) -> None:
        index = self._index[seat]
        seat.planned = self._last_rows.item(index, POSITION)
        del self._leads[(seat.planned - self._steps) % BLOCK_SIZE][seat]
        del self._leaving[last_step := self._last_steps[index]][seat]
        if not self._leaving[last_step]:
            del self._leaving[last_step]
        # The last seat takes its place.
        self._index[self._seats[-1]] = index
        del self._index[seat]
        self._last_rows[index] = self._last_rows[len(self._seats) - 1]
        for column in self._columns:
            column[index] = column[-1]
            column.pop()

    def due(self) -> list[Seat]:
        """Those that must leave before the next step."""
        return list(self._leaving.get(self._steps, ()))

    def out_of_blocks(self) -> list[Seat]:
        """Each must leave before the next step, or else `grow`."""
        return [
            seat for seat, end in self._at_end_of_block() if end == len(seat.blocks) * BLOCK_SIZE
        ]

    def grow(self, seat: Seat, blocks: tuple[int, ...]) -> None:
        self._blocks[self._index[seat]] = seat.blocks = seat.blocks + blocks

    def advance(self) -> SteadyPart:
        self._steps += 1
        count = len(self._seats)
        starts = self._last_rows[:count, POSITION].copy()
        self._last_rows[:count, POSITION] += 1
        rows = self._last_rows[:count].copy()
        lengths, token_ids, logit_tokens = self._constants[:, :count]
        spans = Spans(rows[:, SLOT], starts, lengths, token_ids, self._blocks.copy())
        step, columns = Step(spans, logit_tokens, Rows(rows)), map(list.copy, self._settled_by)
        return SteadyPart(step, self._at_end_of_block(), self._seats.copy(), *columns)

    def _at_end_of_block(self) -> list[tuple[Seat, int]]:
        leads = self._leads[-self._steps % BLOCK_SIZE]
        return [(seat, lead + self._steps) for seat, lead in leads.items()]

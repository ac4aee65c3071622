"""Plans and settles most of a busy step without looking at its sequences one by one.

A seat is *steady* while its next step is its last one, one position on. What a step needs of such
seats is kept in columns, which are copied and gone through by C loops alone.
"""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.sampler.rows import DRAW, POSITION, ROW_FIELDS, SLOT, Int32Array, Rows, Samples
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.step import FED_BACK, Spans


class SteadyPart(NamedTuple):
    """The steady seats of one step, which have its last spans and rows.

    Each computes the token that it drew last, and draws one.
    """

    rows: Rows
    seats: list[Seat]
    sequences: list[TokenSequence]
    tokens: list[list[int]]
    stop_token_ids: list[frozenset[int]]
    blocks: list[tuple[int, ...]]

    def spans(self) -> Spans:
        words = self.rows.words
        lengths, token_ids = np.array([[1], [FED_BACK]], np.int32).repeat(len(words), 1)
        return Spans(words[:, SLOT], words[:, POSITION] - 1, lengths, token_ids, self.blocks)

    def settle(self, samples: Samples, vacated: Collection[Seat]) -> list[tuple[Seat, int, int]]:
        """Append the tokens that change nothing else. Call this once.

        Returns the other seats, each with the end of its span and its row.
        """
        indexes, first_row = range(len(self.seats)), len(samples.token_ids) - len(self.seats)
        token_ids = samples.token_ids[first_row:]
        eventful = {
            *compress(indexes, map(frozenset.__contains__, self.stop_token_ids, token_ids)),
            *compress(indexes, map(vacated.__contains__, self.seats if vacated else ())),
            *(row - first_row for row in (*samples.failed, *samples.scores) if row >= first_row),
        }
        for index in eventful:
            self.tokens[index] = []
        deque(map(list.append, self.tokens, token_ids), maxlen=0)
        words = self.rows.words
        return [
            (self.seats[at], words.item(at, POSITION), first_row + at) for at in sorted(eventful)
        ]

    def filled_blocks(self) -> Iterator[tuple[Seat, int]]:
        """The seats whose span ends with a block, and where it ends."""
        return _at_end_of_block(self.seats, self.rows.words)


class SteadySeats:
    """Every step takes all of these. Meanwhile their positions are kept here, not in the seats."""

    def __init__(self, slots: int) -> None:
        self._index: dict[Seat, int] = {}
        self._columns: tuple[list[Any], ...] = ([], [], [], [], [])
        """Those of `SteadyPart`."""
        self._seats, *_, self._blocks = self._columns
        self._last_rows: Int32Array = np.zeros((slots, ROW_FIELDS), np.int32)
        self._until = np.zeros(slots, np.int32)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, seat: Seat) -> bool:
        return seat in self._index

    def join(self, seat: Seat, until: int) -> None:
        """The seat is steady until `seat.planned` would be `until`."""
        index = self._index[seat] = len(self._seats)
        sequence = seat.sequence
        values = seat, sequence, sequence.tokens, sequence.settings.stop_token_ids, seat.blocks
        for column, value in zip(self._columns, values, strict=True):
            column.append(value)
        too_short = sequence.is_too_short(seat.planned + 1)
        self._last_rows[index] = seat.slot, seat.planned, DRAW, sequence.logprobs, too_short
        self._until[index] = until

    def leave(self, seat: Seat) -> None:
        index, last = self._index[seat], len(self._seats) - 1
        seat.planned = self._last_rows.item(index, POSITION)
        self._index[self._seats[last]] = index
        del self._index[seat]
        self._last_rows[index], self._until[index] = self._last_rows[last], self._until[last]
        for column in self._columns:
            column[index] = column[last]
            column.pop()

    def due(self) -> list[Seat]:
        """Those that must leave before the next step."""
        count = len(self._seats)
        (indexes,) = (self._last_rows[:count, POSITION] == self._until[:count]).nonzero()
        return [self._seats[index] for index in indexes.tolist()]

    def out_of_blocks(self) -> list[Seat]:
        """Each must leave before the next step, or else `grow`."""
        ending = _at_end_of_block(self._seats, self._last_rows[: len(self._seats)])
        return [seat for seat, end in ending if end == len(seat.blocks) * BLOCK_SIZE]

    def grow(self, seat: Seat, blocks: tuple[int, ...]) -> None:
        self._blocks[self._index[seat]] = seat.blocks = seat.blocks + blocks

    def advance(self) -> SteadyPart:
        rows = self._last_rows[: len(self._seats)]
        rows[:, POSITION] += 1
        return SteadyPart(Rows(rows.copy()), *map(list.copy, self._columns))


def _at_end_of_block(seats: list[Seat], rows: Int32Array) -> Iterator[tuple[Seat, int]]:
    ends = rows[:, POSITION]
    (indexes,) = (ends % BLOCK_SIZE == 0).nonzero()
    return zip(map(seats.__getitem__, indexes.tolist()), ends[indexes].tolist(), strict=True)

"""Whose prompts a step reads, and so who gets a seat.

Clients take turns, a step each. But a first token is worth nothing until its whole prompt is read,
so in most steps the client that is nearest to that goes first.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from headrace.sampler.params import MAX_CHOICES
from headrace.scheduling.line import Share
from headrace.scheduling.plan import Plan
from headrace.scheduling.preemption import Preemption
from headrace.scheduling.prefixes import Prefix, Prefixes
from headrace.scheduling.seating import Seating
from headrace.scheduling.sequence import Seat, TokenSequence

# A step passes over so many of a client's sequences that wait for a prefix, and twice that in all.
# Its cost then does not grow with the queue, and a request can pass all the choices of another.
LOOK_AHEAD = MAX_CHOICES
# One step in so many goes strictly by turns, so that short prompts cannot starve long ones.
STRICT_TURN_EVERY = 4
# With more than this left to read, or with several prompts, a client only has its turns.
LONGEST_HURRIED = 4096
# So many sequences may be seated past one that the pool has no room for. Then all wait for it.
MOST_OVERTAKES = 64


class PromptReading:
    """One step's reading of prompts, a priority at a time and the best first."""

    def __init__(
        self, plan: Plan, seating: Seating, prefixes: Prefixes, preemption: Preemption
    ) -> None:
        self.admits = True
        self.lacked_blocks = False
        self._plan = plan
        self._seating = seating
        self._waiting = seating.waiting
        self._prefixes = prefixes
        self._preemption = preemption
        self._snapshots = prefixes.snapshots
        self._passed: dict[Share, int] = {}
        self._looks_left = 2 * LOOK_AHEAD
        self._done: set[Share] = set()
        """They get no more seats in this step."""
        self._shortest_refused = sys.maxsize

    def read(self, priority: int, seats: list[Seat]) -> None:
        """Go round the clients, a prompt each, until the step is full. `seats` have begun."""
        begun: defaultdict[Share, deque[Seat]] = defaultdict(deque)
        for seat in seats:
            if not seat.vacated:
                begun[self._waiting.share_of(seat.sequence)].append(seat)
        while self._has_room and (shares := [*dict.fromkeys([*begun, *self._seatable(priority)])]):
            if len(shares) > 1:
                shares.sort(key=lambda share: self._urgency(share, begun.get(share)))
            for share in shares:
                if not self._has_room:
                    return
                if share in begun:
                    self._go_on(share, begun[share].popleft())
                    if not begun[share]:
                        del begun[share]
                else:
                    self._seat_some_of(share)

    @property
    def _has_room(self) -> bool:
        return bool(self._plan.room and self._plan.prefill_tokens)

    def _seatable(self, priority: int) -> Iterator[Share]:
        """The head of the line, as far as there is a seat for each. No priority passes a better."""
        seats = self._seating.vacancies if self.admits else 0
        for share in self._waiting.ranked:
            if not seats or share.priority != priority:
                return
            if share not in self._done:
                seats -= 1
                yield share
            if self._is_overdue(next(iter(share))):
                return

    def _urgency(self, share: Share, begun: deque[Seat] | None) -> tuple[int, int]:
        sequence = begun[0].sequence if begun else next(iter(share))
        is_alone = share.ready + len(begun or ()) == 1
        if self._plan.number % STRICT_TURN_EVERY and (is_alone or sequence.was_preempted):
            tokens = begun[0].unplanned if begun else self._prefixes.uncached_tokens(sequence)
            if tokens <= LONGEST_HURRIED:
                return -(-tokens // self._plan.chunk_tokens), sequence.key
        return sys.maxsize, share.last_turn

    def _is_overdue(self, sequence: TokenSequence) -> bool:
        if sequence.refused_at is None:
            return False
        overtakes = self._seating.seats_given - sequence.refused_at
        return sequence.was_seated or overtakes >= MOST_OVERTAKES

    def _go_on(self, share: Share, seat: Seat) -> None:
        if not seat.vacated:
            self._plan.add(seat, seat.unplanned)
            self._waiting.note_turn(share)
            if self._snapshots:
                self._snapshots.save(self._plan)

    def _seat_some_of(self, share: Share) -> None:
        """One, and more for as long as no other client is ahead of it in the line."""
        while self.admits and self._has_room:
            if not self._admit_one_of(share):
                self._done.add(share)
                return
            if not (self._seating.vacancies and self._waiting.ranked[:1] == [share]):
                return

    def _admit_one_of(self, share: Share) -> bool:
        for sequence in islice(share, self._passed.get(share, 0), LOOK_AHEAD):
            if len(sequence.tokens) >= self._shortest_refused and not sequence.was_seated:
                return False
            prefix = self._prefixes.find(sequence)
            if not self._prefixes.is_coming(sequence, prefix, self._seating.prefilling):
                return self._admit(share, sequence, prefix)
            self._passed[share] = self._passed.get(share, 0) + 1
            self._looks_left -= 1
            self.admits = self._looks_left > 0
        return False

    def _admit(self, share: Share, sequence: TokenSequence, prefix: Prefix) -> bool:
        while not (seat := self._seating.take(sequence, prefix.blocks)):
            if not self._preemption.for_waiting(sequence):
                self._refuse(sequence)
                return False
            prefix = self._prefixes.find(sequence)
        self._plan.add(seat, seat.unplanned)
        self._waiting.note_turn(share)
        if self._snapshots:
            self._snapshots.begin(self._plan, prefix.found)
        return True

    def _refuse(self, sequence: TokenSequence) -> None:
        if not self._seating.free_slots:
            self.admits = False
            return
        self.lacked_blocks = True
        self._shortest_refused = min(self._shortest_refused, len(sequence.tokens))
        if sequence.refused_at is None:
            sequence.refused_at = self._seating.seats_given

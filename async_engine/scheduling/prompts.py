"""Whose prompts a step reads, and so who gets a seat.

Clients take turns, a step each. But a first token is worth nothing until its whole prompt is read,
so in most steps the client that is nearest to that goes first.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from headrace.sampler.params import MAX_CHOICES
from headrace.scheduling.line import MOST_IN_A_TURN, Share
from headrace.scheduling.plan import Plan
from headrace.scheduling.preemption import Preemption
from headrace.scheduling.prefixes import Prefix, Prefixes
from headrace.scheduling.seating import Seating
from headrace.scheduling.sequence import Seat, TokenSequence

# A step passes over so many of a client's sequences that cannot start yet, and twice that in all.
# Its cost then does not grow with the queue, and a request can pass all the choices of another.
LOOK_AHEAD = MAX_CHOICES
# One step in so many goes strictly by turns, so that short prompts cannot starve long ones.
STRICT_TURN_EVERY = 4
# With more than this left to read, or with many prompts, a client only has its turns.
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
        self._begun: defaultdict[Share, list[Seat]] = defaultdict(list)
        """The prompts that have seats and are yet to be read, the oldest last."""
        self._passed: Counter[Share] = Counter()
        self._looks_left = 2 * LOOK_AHEAD
        self._done: set[Share] = set()
        """They get no more seats in this step."""
        self._shortest_refused = sys.maxsize

    def read(self, priority: int, seats: list[Seat]) -> None:
        """Go round the clients, a prompt each, until the step is full. `seats` have begun."""
        self._begun.clear()
        for seat in sorted(seats, key=lambda seat: -seat.sequence.seniority):
            if not seat.vacated:
                self._begun[self._waiting.share_of(seat.sequence)].append(seat)
        while self._has_room and (turns := self._turns(priority)):
            for share, has_begun in turns:
                if not self._has_room:
                    return
                if has_begun:
                    self._go_on(share)
                else:
                    self._seat_some_of(share)

    @property
    def _has_room(self) -> bool:
        return bool(self._plan.room and self._plan.prefill_tokens)

    def _turns(self, priority: int) -> list[tuple[Share, Seat | None]]:
        """Each client, and the seat of its oldest prompt, or None if that one needs a seat."""
        turns: dict[Share, Seat | None] = {
            s: seats[-1] for s, seats in self._begun.items() if seats
        }
        for share in self._seatable(priority):
            if not (seat := turns.get(share)) or share.ready[0].seniority < seat.sequence.seniority:
                turns[share] = None
        return sorted(turns.items(), key=self._urgency) if len(turns) > 1 else [*turns.items()]

    def _seatable(self, priority: int) -> Iterator[Share]:
        """The head of the line, as far as there is a seat for each. No priority passes a better."""
        seats = self._seating.vacancies if self.admits else 0
        for share in self._waiting.ranked:
            if not seats or share.priority != priority:
                return
            if share not in self._done:
                seats -= 1
                yield share
            if self._is_overdue(share.ready[0]):
                return

    def _urgency(self, turn: tuple[Share, Seat | None]) -> tuple[int, int]:
        share, seat = turn
        sequence = seat.sequence if seat else share.ready[0]
        has_few = len(share.ready) + len(self._begun.get(share, ())) <= MOST_IN_A_TURN
        if self._plan.number % STRICT_TURN_EVERY and (has_few or sequence.was_preempted):
            tokens = seat.unplanned if seat else self._prefixes.uncached_tokens(sequence)
            if tokens <= LONGEST_HURRIED:
                return -(-tokens // self._plan.chunk_tokens), sequence.key
        return sys.maxsize, share.last_turn

    def _is_overdue(self, sequence: TokenSequence) -> bool:
        """Nobody behind it in the line may take the room that it needs."""
        if sequence.refused_at is None:
            return sequence.was_crowded_out
        overtakes = self._seating.seats_given - sequence.refused_at
        return sequence.was_seated or sequence.has_claim or overtakes >= MOST_OVERTAKES

    def _go_on(self, share: Share) -> None:
        if not (seat := self._begun[share].pop()).vacated:
            self._plan.add(seat, seat.unplanned)
            self._waiting.note_turn(share)
            if self._snapshots:
                self._snapshots.save(self._plan)

    def _seat_some_of(self, share: Share) -> None:
        """One, and more for as long as no other client is ahead of it in the line."""
        while self.admits and self._has_room:
            if not self._admit_one_of(share):
                self._done.add(share)
                self._note_look()
                return
            is_next = self._seating.vacancies and self._waiting.ranked[:1] == [share]
            if not is_next or self._begun.get(share):
                return

    def _admit_one_of(self, share: Share) -> bool:
        for sequence in islice(share.ready, self._passed[share], LOOK_AHEAD):
            if len(sequence.tokens) >= self._shortest_refused and not sequence.was_seated:
                return False
            prefix = self._prefixes.find(sequence)
            if not self._prefixes.is_coming(sequence, prefix, self._seating.prefilling):
                return self._admit(share, sequence, prefix)
            self._passed[share] += 1
            self._note_look()
        return False

    def _note_look(self) -> None:
        self._looks_left -= 1
        self.admits &= self._looks_left > 0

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

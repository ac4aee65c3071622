"""Who gives up a seat, and for whom.

A held seat gives way to anyone. Any other gives way only to a better *standing*: a better
priority, then a client with fewer seats, then an earlier first seat. For a sequence that has never
run, its priority alone counts. Every preemption so favours one order, and none goes in circles.
"""

from collections.abc import Iterable
from itertools import islice, takewhile

from headrace.cache.block_pool import BlockPool
from headrace.scheduling.prefixes import Prefixes
from headrace.scheduling.seating import Seating
from headrace.scheduling.sequence import Seat, TokenSequence

# These bound a step's work for replies that want their seats back.
_MOST_RESUMING_CLIENTS = 64
_MOST_CLAIMS_OF_A_CLIENT = 16


class Preemption:
    def __init__(self, seating: Seating, pool: BlockPool, prefixes: Prefixes) -> None:
        self.count = 0
        self.claimed_blocks = 0
        """What `make_way` last found that its claimants need."""
        self._seating = seating
        self._waiting = seating.waiting
        self._pool = pool
        self._prefixes = prefixes

    def make_way(self) -> None:
        """Free room for those who need not wait for it, before a step is filled.

        A seat that is in a step in flight is free only when that has landed.
        """
        self.claimed_blocks = 0
        seating, waiting = self._seating, self._waiting
        if not (waiting.ready and seating.running):
            return
        best, worst = waiting.ranked[0].priority, max(seating.priorities)
        if best < worst:
            urgent = takewhile(lambda sequence: sequence.priority < worst, waiting)
            self._make_room([*islice(urgent, len(seating.free_slots) + len(seating.running))], 0)
        elif best == worst and waiting.resuming and (victim := self._worst_seat()):
            for share in [*islice(waiting.resuming, _MOST_RESUMING_CLIENTS)]:
                claimants = [*islice(share.resumed, _MOST_CLAIMS_OF_A_CLIENT)]
                if share.priority == best and self._outranks(claimants[0], 1, victim):
                    self._make_room(claimants, waiting.place_of(share))
                    if not (victim := self._worst_seat()):
                        return

    def for_waiting(self, sequence: TokenSequence) -> bool:
        """Preempt a held seat for it, unless room is already on its way."""
        if self._seating.draining and self._spare_blocks() >= self._prefixes.blocks_wanted(
            sequence
        ):
            return False
        return self._preempt_held()

    def for_seat(self, needy: Seat) -> bool:
        """Preempt one seat so that this one can grow, unless room is already on its way."""
        if self._seating.draining:
            return False
        if self._preempt_held():
            return True
        if (victim := self._worst_seat()) is None or victim is needy:
            return False
        # Nobody behind it may take the room that it needs to go on.
        victim.sequence.refused_at = self._seating.seats_given
        self._preempt(victim)
        return True

    def _make_room(self, claimants: Iterable[TokenSequence], clients_ahead: int) -> None:
        seating = self._seating
        # The clients that are ahead in the line will take a seat each, if there is one.
        spoken_for = min(clients_ahead, seating.vacancies + len(seating.draining))
        spare_blocks = self._spare_blocks()
        for seats, sequence in enumerate(claimants, 1):
            blocks = self.claimed_blocks + self._prefixes.blocks_wanted(sequence)
            while self._spare_seats() < spoken_for + seats or spare_blocks < blocks:
                if not (self._preempt_held() or self._claim(sequence, seats)):
                    return
                spare_blocks = self._spare_blocks()
            self.claimed_blocks = blocks

    def _spare_seats(self) -> int:
        return len(self._seating.free_slots) + len(self._seating.draining)

    def _spare_blocks(self) -> int:
        return self._pool.spare_after([seat.blocks for seat in self._seating.draining])

    def _claim(self, sequence: TokenSequence, more_seats: int) -> bool:
        victim = self._worst_seat()
        if not (victim and self._outranks(sequence, more_seats, victim)):
            return False
        self._preempt(victim)
        if sequence.was_seated:
            self._waiting.note_claim(sequence)
        return True

    def _outranks(self, sequence: TokenSequence, more_seats: int, seat: Seat) -> bool:
        """`more_seats` is how many its client would gain."""
        rival = seat.sequence
        if not sequence.was_seated:
            return sequence.priority < rival.priority
        is_own = self._waiting.share_of(sequence) is self._waiting.share_of(rival)
        return self._standing(sequence, 0 if is_own else more_seats) < self._standing(rival)

    def _preempt_held(self) -> bool:
        if victim := self._worst_of(self._seating.held):
            self._preempt(victim)
        return victim is not None

    def _worst_seat(self) -> Seat | None:
        seating = self._seating
        return self._worst_of(seat for seat in seating.running.values() if seat not in seating.held)

    def _worst_of(self, seats: Iterable[Seat]) -> Seat | None:
        return max(seats, key=lambda seat: self._standing(seat.sequence), default=None)

    def _standing(self, sequence: TokenSequence, more_seats: int = 0) -> tuple[int, int, int]:
        """Lower is better."""
        seats = self._waiting.share_of(sequence).seats + more_seats
        return sequence.priority, seats, sequence.seniority

    def _preempt(self, victim: Seat) -> None:
        victim.sequence.was_preempted = True
        self._waiting.add(victim.sequence)
        self._seating.vacate(victim)
        self.count += 1

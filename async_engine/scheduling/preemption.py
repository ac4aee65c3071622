"""Who gives up a seat, and for whom.

A held seat gives way to anyone. Any other gives way only to a better *standing*: a better
priority, then a client with fewer seats, then an earlier first seat. For a sequence that has never
run or was crowded out, its priority alone counts. Every preemption so favours one order, and none
goes in circles.
"""

from collections.abc import Iterable
from itertools import islice, takewhile

from headrace.cache.block_pool import BLOCK_SIZE, BlockPool
from headrace.scheduling.line import MOST_IN_A_TURN
from headrace.scheduling.prefixes import Prefixes
from headrace.scheduling.seating import Seating
from headrace.scheduling.sequence import Seat, TokenSequence

# These bound a step's work for replies that want their seats back.
_MOST_RESUMING_CLIENTS = 64
_MOST_CLAIMS_OF_A_CLIENT = 16
# Room is made for the prompts of so many steps, which is as long as a seat takes to come free.
_STEPS_AHEAD = 2
_STEPS_OF_GROWTH = 2 * _STEPS_AHEAD


class Preemption:
    def __init__(
        self, seating: Seating, pool: BlockPool, prefixes: Prefixes, step_tokens: int
    ) -> None:
        self.count = 0
        self.claimed_blocks = 0
        """What `make_way` last found that its claimants need."""
        self._seating = seating
        self._waiting = seating.waiting
        self._pool = pool
        self._prefixes = prefixes
        self._step_tokens = step_tokens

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
            for share in waiting.resuming[:_MOST_RESUMING_CLIENTS]:
                if self._outranks(share.ready[0], 1, victim):
                    claimants = share.ready[:_MOST_CLAIMS_OF_A_CLIENT]
                    self._make_room(
                        [s for s in claimants if s.may_reclaim], waiting.place_of(share)
                    )
                    if not (victim := self._worst_seat()):
                        return

    def for_waiting(self, sequence: TokenSequence) -> bool:
        """Preempt a held seat for it, unless room is already on its way."""
        if self._seating.draining and self._will_have(1, self._prefixes.blocks_wanted(sequence)):
            return False
        return self._preempt_held()

    def for_seat(self, needy: Seat) -> bool:
        """Preempt one seat so that this one can grow, unless room is already on its way."""
        if self._seating.draining:
            return False
        if self._preempt_held():
            return True
        victim = max(self._seating.running.values(), key=self._standing_in_pool)
        if victim is needy:
            return False
        victim.sequence.was_crowded_out = True
        self._preempt(victim)
        # At the back of a long line it would outlast its siblings, and read their prompt again.
        if victim.sequence.shares_prompt and self._waiting.is_crowded:
            self._waiting.note_claim(victim.sequence)
        return True

    def _make_room(self, claimants: Iterable[TokenSequence], clients_ahead: int) -> None:
        seating = self._seating
        # The clients that are ahead in the line will take a seat each, if there is one.
        spoken_for = min(clients_ahead, seating.vacancies + len(seating.draining))
        tokens = 0
        for seats, sequence in enumerate(claimants, 1):
            blocks, margin = self.claimed_blocks + self._prefixes.blocks_wanted(sequence), 0
            while not self._will_have(spoken_for + seats, blocks + margin):
                if not (self._preempt_held() or self._claim(sequence, seats)):
                    return
                # Until that room is free, the streams go on taking blocks.
                margin = len(seating.running) * _STEPS_OF_GROWTH // BLOCK_SIZE
            self.claimed_blocks = blocks
            # Even if it needs nobody's room, one that is ahead and does not fit would block it.
            if sequence.may_reclaim and seats == 1:
                self._waiting.note_claim(sequence)
            tokens += self._prefixes.uncached_tokens(sequence)
            if tokens >= _STEPS_AHEAD * self._step_tokens:
                return

    def _will_have(self, seats: int, blocks: int) -> bool:
        """Whether so many are spare once the steps in flight have landed."""
        pool, draining = self._pool, self._seating.draining
        if len(self._seating.free_slots) + len(draining) < seats:
            return False
        leaving = (seat.blocks for seat in draining)
        return pool.free + pool.cached >= blocks or pool.spare_after(leaving) >= blocks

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
        if not sequence.may_reclaim:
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

    def _standing_in_pool(self, seat: Seat) -> tuple[int, int, int]:
        """Choices share their prompt's blocks, so together they count for one seat."""
        priority, seats, seniority = self._standing(seat.sequence)
        if seat.sequence.shares_prompt:
            seats = -(-seats // MOST_IN_A_TURN)
        return priority, seats, seniority

    def _preempt(self, victim: Seat) -> None:
        victim.sequence.was_preempted = True
        self._waiting.add(victim.sequence)
        self._seating.vacate(victim)
        self.count += 1

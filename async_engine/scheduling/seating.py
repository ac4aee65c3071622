"""Who is on the device, and which of them a step has to look at."""

from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

from headrace.cache.block_pool import BLOCK_SIZE, BlockPool, blocks_for
from headrace.scheduling.line import WaitingLine
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.steady import SteadySeats


class Seating:
    """A running seat is steady, or is attended to in each step, or is held and is neither."""

    def __init__(
        self,
        slots: int,
        pool: BlockPool,
        waiting: WaitingLine,
        on_release: Callable[[Seat], None] | None,
    ) -> None:
        self.waiting = waiting
        self.running: dict[int, Seat] = {}
        """By key, in the order they were seated."""
        self.priorities: Counter[int] = Counter()
        """Of those running."""
        self.free_slots = list(reversed(range(slots)))
        self.steady = SteadySeats(slots)
        self.prefilling: set[Seat] = set()
        self.held: dict[Seat, None] = {}
        self.draining: dict[Seat, None] = {}
        """Vacated, but a step in flight can still write their blocks and their slots."""
        self.planned_steps = self.seats_given = 0
        self._committed_steps = 0
        self._attended: set[Seat] = set()
        self._pool = pool
        self._on_release = on_release

    @property
    def vacancies(self) -> int:
        """The seats that anyone can have."""
        return len(self.free_slots) + len(self.held)

    def take(self, sequence: TokenSequence, prefix: list[int]) -> Seat | None:
        if not self.free_slots:
            return None
        # All known tokens get their blocks now, so that a long prompt is never left half read.
        blocks = self._pool.take(blocks_for(len(sequence.tokens)) - len(prefix), prefix)
        if blocks is None:
            return None
        number, slot = self.seats_given, self.free_slots.pop()
        self.seats_given += 1
        seat = Seat(sequence, number, slot, blocks, len(prefix) * BLOCK_SIZE, len(prefix))
        self.waiting.note_seated(sequence)
        if not sequence.was_seated:
            sequence.note_first_seat(number, seat.planned)
        sequence.refused_at, sequence.was_crowded_out = None, False
        self.priorities[sequence.priority] += 1
        self.running[sequence.key] = seat
        self._attended.add(seat)
        self.prefilling.add(seat)
        return seat

    def attended(self) -> list[Seat]:
        """Oldest first. A held seat drops out, until somebody attends to it again."""
        for seat in [seat for seat in self._attended if seat.sequence.is_held]:
            self._attended.remove(seat)
            self.held[seat] = None
        return sorted(self._attended, key=attrgetter("number"))

    def steady_priorities(self) -> Iterable[int]:
        if self.steady and len(self.priorities) == 1:
            return self.priorities
        return {seat.sequence.priority for seat in self.steady}

    def attend_to(self, seat: Seat) -> None:
        if seat in self.steady:
            self.steady.leave(seat)
            seat.last_step = self.planned_steps
        self.held.pop(seat, None)
        self._attended.add(seat)

    def make_steady(self, seat: Seat, until: int) -> None:
        self._attended.remove(seat)
        self.steady.join(seat, until)

    def vacate(self, seat: Seat) -> None:
        self.attend_to(seat)
        self._attended.remove(seat)
        self.prefilling.discard(seat)
        del self.running[seat.sequence.key]
        self.priorities[priority := seat.sequence.priority] -= 1
        if not self.priorities[priority]:
            del self.priorities[priority]
        self.waiting.note_unseated(seat.sequence)
        seat.vacated = True
        if seat.last_step > self._committed_steps:
            self.draining[seat] = None
        else:
            self._release(seat)

    def note_committed(self) -> None:
        self._committed_steps += 1
        for seat in [seat for seat in self.draining if seat.last_step == self._committed_steps]:
            del self.draining[seat]
            self._release(seat)

    def abandon_steps(self) -> None:
        while self._committed_steps < self.planned_steps:
            self.note_committed()

    def _release(self, seat: Seat) -> None:
        if self._on_release:
            self._on_release(seat)
        self._pool.release(seat.blocks)
        self.free_slots.append(seat.slot)

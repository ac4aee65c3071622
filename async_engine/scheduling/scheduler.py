"""Decides who runs in each step, and owns every block, slot and snapshot.

It never waits and knows no torch, so a test can drive it through any interleaving.
"""

import sys
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import count, islice, takewhile
from operator import attrgetter

from headrace.cache.block_pool import BLOCK_SIZE, BlockPool, blocks_for
from headrace.sampler.params import MAX_CHOICES
from headrace.sampler.rows import Samples
from headrace.scheduling.drafter import MOST_DRAFTED
from headrace.scheduling.plan import Gains, Plan, PlannedSpan, settle
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.snapshots import SnapshotPolicy
from headrace.scheduling.steady import SteadySeats
from headrace.scheduling.step import Step
from headrace.signals import Signal

# With more, a step is bound by arithmetic, and a wrong guess is no longer nearly free.
MOST_DRAFTING_STREAMS = 4
# A step looks this far past the free seats, so its cost does not grow with the queue. It lets a
# request pass all the choices of another, which wait for their common prefix.
_LOOK_AHEAD = MAX_CHOICES


@dataclass(frozen=True, slots=True)
class Capacity:
    blocks: int
    slots: int
    """Most sequences on the device at once, and most rows of logits in a step."""
    step_tokens: int
    snapshots: int | None = None
    """Room for copies of a slot's recurrent state. None if the model has no such state."""


class Scheduler:
    def __init__(self, capacity: Capacity, *, speculate: bool = False) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.waiting: OrderedDict[int, TokenSequence] = OrderedDict()
        self.running: dict[int, Seat] = {}
        """In the order they were seated. The first one always advances."""
        self.free_slots = list(reversed(range(capacity.slots)))
        self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        self.changed = Signal()
        """Sent when there may be a step to plan that there was not before."""
        self.snapshots: SnapshotPolicy | None = None
        if capacity.snapshots is not None:
            self.snapshots = SnapshotPolicy(
                capacity.snapshots, self.pool, self.waiting.values(), capacity.slots + _LOOK_AHEAD
            )
        # A wrong guess cannot be taken out of a recurrent state again.
        self.speculates = speculate and not self.snapshots
        self._drafts_in_flight = False
        self._capacity = capacity
        self._uncommitted: deque[Plan] = deque()
        self._planned_steps = 0
        self._seat_numbers = count()
        # A running seat is steady, or is attended to in each step, or is held and is neither.
        self._steady = SteadySeats(capacity.slots)
        self._attended: set[Seat] = set()
        self._prefilling: set[Seat] = set()
        self._draining: list[Seat] = []
        self._pool_is_full = False

    @property
    def vacancies(self) -> int:
        """How many of those waiting can expect a seat without anyone leaving."""
        if self._pool_is_full and self.waiting:
            return 0
        return self._capacity.slots - len(self.running)

    def add(self, sequence: TokenSequence) -> None:
        """The sequence must fit in the pool alone."""
        self.waiting[sequence.key] = sequence
        self.changed.send()

    def abort(self, key: int) -> None:
        """Forget the sequence, whatever its state. No further output will name it."""
        self.waiting.pop(key, None)
        if seat := self.running.get(key):
            self._vacate(seat)
        self.changed.send()

    def set_paused(self, sequence: TokenSequence, paused: bool) -> None:
        if sequence.paused != paused:
            sequence.paused = paused
            self._reconsider(sequence)

    def credit(self, sequence: TokenSequence, tokens: int) -> None:
        sequence.allowance += tokens
        self._reconsider(sequence)

    def plan(self, prefill_tokens: int = sys.maxsize) -> Step | None:
        """The next step, or None if nothing can run until something changes.

        While any sequence is streaming, the step takes at most `prefill_tokens` of prompts.
        """
        drafts = self._drafts()
        # A draft starts from a known token, and how much of it holds decides the next step.
        if self._uncommitted and (drafts or self._drafts_in_flight):
            return None
        for seat in (*self._steady.due(), *drafts):
            self._attend_to(seat)
        for seat in self._steady.out_of_blocks():
            # Where blocks are scarce, they go by age.
            if not self._pool_is_full and (block := self.pool.take(1)):
                self._steady.grow(seat, block)
            else:
                self._attend_to(seat)
        self._attended = {seat for seat in self._attended if not seat.sequence.is_held}
        if not (self._steady or any(seat.unplanned == 1 for seat in self._attended)):
            prefill_tokens = sys.maxsize
        capacity = self._capacity
        plan = Plan(self._planned_steps + 1, capacity.step_tokens, capacity.slots, prefill_tokens)
        plan.reserve(len(self._steady))
        self._pool_is_full = False
        for seat in sorted(self._attended, key=attrgetter("number")):
            self._continue(seat, plan, drafts.get(seat))
        if not self._pool_is_full:
            self._admit(plan)
        if self._steady:
            plan.steady = self._steady.advance()
        elif not plan.planned_spans:
            return None
        self._planned_steps += 1
        self._uncommitted.append(plan)
        return plan.step()

    def commit(self, samples: Samples) -> Gains:
        """Take in the results of the oldest step in flight."""
        self._drafts_in_flight = False
        plan = self._uncommitted.popleft()
        gains = Gains([], [])
        for planned in plan.planned_spans:
            self._settle(planned, samples, gains)
        if steady := plan.steady:
            gains.others.extend(steady.sequences)
            for eventful in steady.settle(samples, {*self._draining}):
                self._settle(PlannedSpan(*eventful), samples, gains)
            for seat, end in steady.filled_blocks():
                if not seat.vacated:
                    self._index_blocks(seat, end)
        if self._draining:
            draining, self._draining = self._draining, []
            for seat in draining:
                self._release_when_drained(seat)
        if self.snapshots:
            self.snapshots.land(plan)
        self.changed.send()
        return gains

    def _reconsider(self, sequence: TokenSequence) -> None:
        if seat := self.running.get(sequence.key):
            self._attend_to(seat)
        self.changed.send()

    def _attend_to(self, seat: Seat) -> None:
        if seat in self._steady:
            self._steady.leave(seat)
            seat.last_step = self._planned_steps
        self._attended.add(seat)

    def _continue(self, seat: Seat, plan: Plan, draft: list[int] | None) -> None:
        unplanned = 0 if seat.vacated else seat.unplanned
        if not (unplanned and plan.room) or (unplanned > 1 and not plan.prefill_tokens):
            return
        if not self._grow(seat):
            self._pool_is_full = True
        elif draft and unplanned == 1:
            plan.add(seat, 1, self._fit(seat, draft[: plan.room - 1]))
        elif seat.planned < (until := self._steady_until(seat)):
            self._attended.remove(seat)
            self._steady.join(seat, until)
            plan.reserve(1)
        else:
            plan.add(seat, unplanned)
            if self.snapshots:
                self.snapshots.save(plan)

    def _steady_until(self, seat: Seat) -> int:
        if self.snapshots:  # The step that fills a block may have a state to save.
            return min(seat.steady_until, blocks_for(seat.planned + 1) * BLOCK_SIZE - 1)
        return seat.steady_until

    def _settle(self, planned: PlannedSpan, samples: Samples, gains: Gains) -> None:
        seat, sequence = planned.seat, planned.seat.sequence
        if seat.vacated:
            return
        accepted = settle(planned, samples)
        self.accepted_tokens += accepted
        self._index_blocks(seat, planned.end + accepted)
        if planned.drawn_row is not None:
            self._prefilling.discard(seat)
        is_urgent = sequence.end or planned.end == sequence.prompt_length
        (gains.urgent if is_urgent else gains.others).append(sequence)
        if sequence.end:
            self._vacate(seat)

    def _index_blocks(self, seat: Seat, computed: int) -> None:
        while (block := seat.indexed_blocks) < computed // BLOCK_SIZE:
            self.pool.index(seat.blocks[block], seat.sequence.hashes[block])
            seat.indexed_blocks += 1

    def _drafts(self) -> dict[Seat, list[int]]:
        if not self.speculates or not 0 < len(self.running) <= MOST_DRAFTING_STREAMS:
            return {}
        longest = MOST_DRAFTED // len(self.running)
        return {s: draft[:longest] for s in self.running.values() if (draft := s.sequence.draft())}

    def _fit(self, seat: Seat, draft: list[int]) -> list[int]:
        """As much of the draft as there are blocks for. Nobody is preempted for a guess."""
        if seat.length + len(draft) > len(seat.blocks) * BLOCK_SIZE:
            seat.blocks += self.pool.take(1) or ()
        draft = draft[: len(seat.blocks) * BLOCK_SIZE - seat.length]
        self.drafted_tokens += len(draft)
        self._drafts_in_flight |= bool(draft)
        return draft

    def _grow(self, seat: Seat) -> bool:
        """Give the seat a block for its next token, at the cost of held or younger ones."""
        while seat.length > len(seat.blocks) * BLOCK_SIZE:
            if block := self.pool.take(1):
                seat.blocks += block
            elif not self._preempt_for(seat):
                return False
        return True

    def _admit(self, plan: Plan) -> None:
        if not (self.waiting and plan.room and plan.prefill_tokens):
            return
        ready = (sequence for sequence in self.waiting.values() if not sequence.is_held)
        for sequence in list(islice(ready, len(self.free_slots) + _LOOK_AHEAD)):
            while True:
                reusable = range(sequence.reusable_blocks)
                prefix = self.pool.find_prefix(sequence.hashes[block] for block in reusable)
                found = len(prefix)
                if self.snapshots:
                    # The blocks past the snapshot may be shared, so it computes copies of its own.
                    del prefix[self.snapshots.restorable(sequence, found) :]
                if len(prefix) in reusable and self._is_being_computed(sequence, len(prefix)):
                    break
                if seat := self._seat(sequence, prefix):
                    plan.add(seat, seat.unplanned)
                    if self.snapshots:
                        self.snapshots.begin(plan, found)
                    break
                # Nobody overtakes for want of room, or a long prompt could wait for ever.
                if not self._preempt_for(None):
                    self._pool_is_full = bool(self.free_slots)
                    return
            if not (plan.room and plan.prefill_tokens):
                return

    def _is_being_computed(self, sequence: TokenSequence, block: int) -> bool:
        """If so, waiting a step or two for it is cheaper than computing it twice."""
        if self.snapshots:
            return self.snapshots.is_being_saved(sequence, block)
        return any(
            seat.indexed_blocks <= block < len(seat.sequence.tokens) // BLOCK_SIZE
            and not seat.sequence.is_held
            and seat.sequence.hashes[block] == sequence.hashes[block]
            for seat in self._prefilling
        )

    def _seat(self, sequence: TokenSequence, prefix: list[int]) -> Seat | None:
        if not self.free_slots:
            return None
        # All known tokens get their blocks now, so that a long prompt is never left half read.
        blocks = self.pool.take(blocks_for(len(sequence.tokens)) - len(prefix), prefix)
        if blocks is None:
            return None
        number, slot = next(self._seat_numbers), self.free_slots.pop()
        seat = Seat(sequence, number, slot, blocks, len(prefix) * BLOCK_SIZE, len(prefix))
        if not sequence.was_seated:
            sequence.was_seated, sequence.cached_tokens = True, seat.planned
        del self.waiting[sequence.key]
        self.running[sequence.key] = seat
        self._attended.add(seat)
        self._prefilling.add(seat)
        return seat

    def _preempt_for(self, needy: Seat | None) -> bool:
        """Send back a held sequence, or else the youngest that came after `needy`."""
        if self._draining:
            return False  # Room is already on its way.
        youngest_first = list(reversed(self.running.values()))
        victims = [seat for seat in youngest_first if seat.sequence.is_held]
        if needy:
            victims += takewhile(lambda seat: seat is not needy, youngest_first)
        if not victims:
            return False
        sequence = victims[0].sequence
        self._vacate(victims[0])
        self.waiting[sequence.key] = sequence
        self.waiting.move_to_end(sequence.key, last=False)
        self.preemptions += 1
        return True

    def _vacate(self, seat: Seat) -> None:
        self._attend_to(seat)
        self._attended.remove(seat)
        self._prefilling.discard(seat)
        del self.running[seat.sequence.key]
        seat.vacated = True
        self._release_when_drained(seat)

    def _release_when_drained(self, seat: Seat) -> None:
        if seat.last_step > self._planned_steps - len(self._uncommitted):
            # A step in flight can still write its blocks and its slot.
            return self._draining.append(seat)
        if self.snapshots:
            self.snapshots.end(seat)
        self.pool.release(seat.blocks)
        self.free_slots.append(seat.slot)

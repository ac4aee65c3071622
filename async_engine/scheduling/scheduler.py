"""Decides who runs in each step, and owns every block, slot and snapshot.

It never waits and knows no torch, so a test can drive it through any interleaving.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

from headrace.cache.block_pool import BLOCK_SIZE, BlockPool, blocks_for
from headrace.sampler.params import MAX_CHOICES
from headrace.sampler.rows import Samples
from headrace.scheduling.drafter import MOST_DRAFTED
from headrace.scheduling.plan import Gains, Plan, PlannedSpan, settle
from headrace.scheduling.seating import Seating
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.snapshots import SnapshotPolicy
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
        self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        self.changed = Signal()
        """Sent when there may be a step to plan that there was not before."""
        self.snapshots: SnapshotPolicy | None = None
        if capacity.snapshots is not None:
            self.snapshots = SnapshotPolicy(
                capacity.snapshots, self.pool, self.waiting.values(), capacity.slots + _LOOK_AHEAD
            )
        on_release = self.snapshots.end if self.snapshots else None
        self._seating = Seating(capacity.slots, self.pool, on_release)
        self.running, self.free_slots = self._seating.running, self._seating.free_slots
        # A wrong guess cannot be taken out of a recurrent state again.
        self.speculates = speculate and not self.snapshots
        self._drafts_in_flight = False
        self._capacity = capacity
        self._uncommitted: deque[Plan] = deque()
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
        """Forget the sequence, whatever its state. It gains nothing more."""
        self.waiting.pop(key, None)
        if seat := self.running.get(key):
            self._seating.vacate(seat)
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
        seating, capacity = self._seating, self._capacity
        attended = self._attended(drafts)
        if not (seating.steady or any(seat.unplanned == 1 for seat in attended)):
            prefill_tokens = sys.maxsize
        plan = Plan(seating.planned_steps + 1, capacity.step_tokens, capacity.slots, prefill_tokens)
        plan.reserve(len(seating.steady))
        self._pool_is_full = False
        for seat in attended:
            self._continue(seat, plan, drafts.get(seat))
        if not self._pool_is_full:
            self._admit(plan)
        if seating.steady:
            plan.steady = seating.steady.advance()
        elif not plan.planned_spans:
            return None
        seating.planned_steps += 1
        self._uncommitted.append(plan)
        return plan.step()

    def commit(self, samples: Samples) -> Gains:
        """Take in the results of the oldest step in flight."""
        self._drafts_in_flight = False
        plan, gains = self._uncommitted.popleft(), Gains([], [])
        for planned in plan.planned_spans:
            self._settle(planned, samples, gains)
        if steady := plan.steady:
            gains.others.extend(steady.sequences)
            for eventful in steady.settle(samples, self._seating.draining):
                self._settle(PlannedSpan(*eventful), samples, gains)
            for seat, end in steady.filled_blocks:
                if not seat.vacated:
                    self._index_blocks(seat, end)
        self._seating.note_committed()
        if self.snapshots:
            self.snapshots.land(plan)
        self.changed.send()
        return gains

    def _reconsider(self, sequence: TokenSequence) -> None:
        if seat := self.running.get(sequence.key):
            self._seating.attend_to(seat)
        self.changed.send()

    def _attended(self, drafting: Iterable[Seat]) -> list[Seat]:
        """The seats that the next step must look at, once the steady ones have their blocks."""
        seating, steady = self._seating, self._seating.steady
        for seat in (*steady.due(), *drafting):
            seating.attend_to(seat)
        attended, growing = seating.attended(), steady.out_of_blocks()
        # What is scarce goes by age, be it the room in a step or blocks.
        if len(steady) + len(attended) > self._capacity.step_tokens:
            rivals = list(self.running.values())
        elif len(growing) + len(attended) > self.pool.free + self.pool.cached:
            rivals = growing
        else:
            for seat in growing:
                steady.grow(seat, self.pool.take(1) or ())
            return attended
        for seat in rivals:
            seating.attend_to(seat)
        return seating.attended()

    def _continue(self, seat: Seat, plan: Plan, draft: list[int] | None) -> None:
        unplanned = 0 if seat.vacated else seat.unplanned
        if not (unplanned and plan.room) or (unplanned > 1 and not plan.prefill_tokens):
            return
        if not self._grow(seat):
            self._pool_is_full = True
        elif draft and unplanned == 1:
            plan.add(seat, 1, self._fit(seat, draft[: plan.room - 1]))
        elif seat.planned < (until := self._steady_until(seat)):
            self._seating.make_steady(seat, until)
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
            self._seating.prefilling.discard(seat)
        is_urgent = sequence.end or planned.end == sequence.prompt_length
        (gains.urgent if is_urgent else gains.others).append(sequence)
        if sequence.end:
            self._seating.vacate(seat)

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
                if seat := self._seating.take(sequence, prefix):
                    del self.waiting[sequence.key]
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
            for seat in self._seating.prefilling
        )

    def _preempt_for(self, needy: Seat | None) -> bool:
        """Send back a held sequence, or else the youngest that came after `needy`."""
        if self._seating.draining:
            return False  # Room is already on its way.
        youngest_first = list(reversed(self.running.values()))
        victims = [seat for seat in youngest_first if seat.sequence.is_held]
        if needy:
            victims += takewhile(lambda seat: seat is not needy, youngest_first)
        if not victims:
            return False
        sequence = victims[0].sequence
        self._seating.vacate(victims[0])
        self.waiting[sequence.key] = sequence
        self.waiting.move_to_end(sequence.key, last=False)
        self.preemptions += 1
        return True

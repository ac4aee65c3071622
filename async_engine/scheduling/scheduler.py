"""Decides who runs in each step, and owns every block, slot and snapshot.

It never waits and knows no torch, so a test can drive it through any interleaving.
"""

import sys
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import islice, takewhile

from headrace.cache.block_pool import BLOCK_SIZE, BlockPool, blocks_for
from headrace.sampler.params import MAX_CHOICES
from headrace.sampler.rows import Samples
from headrace.scheduling.drafter import MOST_DRAFTED
from headrace.scheduling.plan import Plan, settle
from headrace.scheduling.sequence import Seat, TokenSequence
from headrace.scheduling.snapshots import SnapshotPolicy
from headrace.scheduling.step import Step, StepOutput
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
        self._seats_draining = 0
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
            self.changed.send()

    def credit(self, sequence: TokenSequence, tokens: int) -> None:
        sequence.allowance += tokens
        self.changed.send()

    def plan(self, prefill_tokens: int = sys.maxsize) -> Step | None:
        """The next step, or None if nothing can run until something changes.

        While any sequence is streaming, the step takes at most `prefill_tokens` of prompts.
        """
        drafts = self._drafts()
        # A draft starts from a known token, and how much of it holds decides the next step.
        if self._uncommitted and (drafts or self._drafts_in_flight):
            return None
        if not any(
            seat.unplanned == 1 and not seat.sequence.is_held for seat in self.running.values()
        ):
            prefill_tokens = sys.maxsize
        plan = Plan(self._capacity.step_tokens, self._capacity.slots, prefill_tokens)
        self._pool_is_full = False
        for seat in list(self.running.values()):
            unplanned = 0 if seat.vacated or seat.sequence.is_held else seat.unplanned
            if not (unplanned and plan.room) or (unplanned > 1 and not plan.prefill_tokens):
                continue
            if not self._grow(seat):
                self._pool_is_full = True
            elif seat in drafts and unplanned == 1:
                plan.add(seat, 1, self._fit(seat, drafts[seat][: plan.room - 1]))
            else:
                plan.add(seat, unplanned)
                if self.snapshots:
                    self.snapshots.save(plan)
        if not self._pool_is_full:
            self._admit(plan)
        if not plan.planned_spans:
            return None
        self._uncommitted.append(plan)
        return plan.step()

    def commit(self, samples: Samples) -> list[StepOutput]:
        """Take in the results of the oldest step in flight."""
        outputs = []
        self._drafts_in_flight = False
        plan = self._uncommitted.popleft()
        for planned in plan.planned_spans:
            seat = planned.seat
            seat.steps_in_flight -= 1
            if seat.vacated:
                if not seat.steps_in_flight:
                    self._seats_draining -= 1
                    self._release(seat)
                continue
            gained = settle(planned, samples)
            outputs += gained
            accepted = len(gained) - 1 if planned.draft else 0
            self.accepted_tokens += accepted
            while seat.indexed_blocks < (planned.end + accepted) // BLOCK_SIZE:
                block = seat.indexed_blocks
                self.pool.index(seat.blocks[block], seat.sequence.hashes[block])
                seat.indexed_blocks += 1
            if gained and gained[-1].end:
                self._vacate(seat)
        if self.snapshots:
            self.snapshots.land(plan)
        self.changed.send()
        return outputs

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
            for seat in self.running.values()
        )

    def _seat(self, sequence: TokenSequence, prefix: list[int]) -> Seat | None:
        if not self.free_slots:
            return None
        # All known tokens get their blocks now, so that a long prompt is never left half read.
        blocks = self.pool.take(blocks_for(len(sequence.tokens)) - len(prefix), prefix)
        if blocks is None:
            return None
        seat = Seat(sequence, self.free_slots.pop(), blocks, len(prefix) * BLOCK_SIZE, len(prefix))
        if not sequence.was_seated:
            sequence.was_seated, sequence.cached_tokens = True, seat.planned
        del self.waiting[sequence.key]
        self.running[sequence.key] = seat
        return seat

    def _preempt_for(self, needy: Seat | None) -> bool:
        """Send back a held sequence, or else the youngest that came after `needy`."""
        if self._seats_draining:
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
        del self.running[seat.sequence.key]
        seat.vacated = True
        if seat.steps_in_flight:
            self._seats_draining += 1  # Those steps can still write its blocks and its slot.
        else:
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        if self.snapshots:
            self.snapshots.end(seat)
        self.pool.release(seat.blocks)
        self.free_slots.append(seat.slot)

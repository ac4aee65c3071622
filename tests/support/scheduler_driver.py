"""Steps a real scheduler over the fake model, checking what must hold at every moment."""

import itertools
from collections import deque

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.sampler.rows import NO_LOGPROBS
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Capacity, Scheduler
from headrace.scheduling.sequence import TokenSequence
from tests.support.fake_device import FakeModel


def prompt_of(length, family=0):
    """Prompts of one family begin alike, and those of two families share nothing."""
    return tuple(range(1000 * (family + 1), 1000 * (family + 1) + length))


def progress(sequence):
    return len(sequence.tokens), len(sequence.scores), len(sequence.prompt_scores), sequence.end


class Driver:
    def __init__(
        self, scripts=None, *, blocks=64, slots=8, step_tokens=256, snapshots=None, speculate=False
    ):
        self.capacity = Capacity(blocks, slots, step_tokens, snapshots)
        self.scheduler = Scheduler(self.capacity, speculate=speculate)
        self.prefill_tokens = step_tokens
        self.model = FakeModel(scripts, snapshots)
        self.steps = []
        self.in_flight = deque()
        self.ends = {}
        self._sequences = []
        self._keys = itertools.count()

    @property
    def computed_tokens(self):
        return sum(len(span.token_ids) for step in self.steps for span in step.spans)

    def add(self, prompt, max_tokens, settings=None, **fields):
        key = next(self._keys)
        fields.setdefault("client", -1 - key)
        sequence = TokenSequence(key, list(prompt), max_tokens, settings or Settings(), **fields)
        self.scheduler.add(sequence)
        self._sequences.append(sequence)
        return sequence

    def abort(self, sequence):
        self.scheduler.abort(sequence.key)
        self.ends.setdefault(sequence.key, "abort")
        self._check_accounts()

    def plan(self):
        if step := self.scheduler.plan(self.prefill_tokens):
            assert sum(len(span.token_ids) for span in step.spans) <= self.capacity.step_tokens
            assert len(step.rows) <= self.capacity.slots
            assert all(span.token_ids for span in step.spans)
            busy_slots = {span.slot for earlier in self.in_flight for span in earlier.spans}
            assert busy_slots.isdisjoint(setup.slot for setup in step.setups)
            seated = {seat.slot: seat.sequence for seat in self.scheduler.running.values()}
            for row in step.rows:
                assert row.position - seated[row.slot].prompt_length < seated[row.slot].allowance
            assert not any(seated[span.slot].is_held for span in step.spans)
            self._check_writes(step)
            self.steps.append(step)
            self.in_flight.append(step)
        self._check_accounts()
        return step

    def land(self):
        running = [seat.sequence for seat in self.scheduler.running.values()]
        before = {sequence: progress(sequence) for sequence in self._sequences}
        gains = self.scheduler.commit(self.model.run(self.in_flight.popleft()))
        gained = [sequence for sequence in before if progress(sequence) != before[sequence]]
        for sequence in gained:
            assert sequence in running
            assert sequence.key not in self.ends
            assert sequence in (gains.urgent if sequence.end else gains.urgent + gains.others)
            if sequence.end:
                self.ends[sequence.key] = sequence.end
        self._check_accounts()
        return gained

    def advance(self, steps=1):
        """Land steps as the pipeline does, each with the next one already in flight."""
        for _ in range(steps):
            while len(self.in_flight) < 2 and self.plan():
                pass
            if not self.in_flight:
                return False
            self.land()
        return True

    def finish(self):
        """Run until nothing can, and check that only held sequences are left."""
        assert not self.advance(5000), "the scheduler goes round in circles"
        seated = [seat.sequence for seat in self.scheduler.running.values()]
        waiting = [each for each in self._sequences if each.key in self.scheduler.waiting]
        assert all(sequence.is_held for sequence in [*seated, *waiting])

    def output(self, sequence):
        return sequence.tokens[sequence.prompt_length :]

    def prompt_scores(self, sequence):
        return list(sequence.prompt_scores)

    def assert_as_if_alone(self, *sequences):
        for sequence in sequences:
            prompt, output = sequence.tokens[: sequence.prompt_length], self.output(sequence)
            wanted_output, wanted_scores = self.model.output_alone(sequence), []
            if sequence.prompt_logprobs != NO_LOGPROBS:
                wanted_scores = self.model.scores_alone(prompt, 1, sequence.prompt_logprobs)
            prompt_scores = self.prompt_scores(sequence)
            if self.ends[sequence.key] == "abort":
                del wanted_output[len(output) :], wanted_scores[len(prompt_scores) :]
            else:
                complete = sequence.grammar and len(output) == sequence.grammar.length
                natural_end = "complete" if complete else "length"
                stopped = not sequence.settings.stop_token_ids.isdisjoint(output)
                assert self.ends[sequence.key] == ("stop" if stopped else natural_end)
            assert output == wanted_output
            assert prompt_scores == wanted_scores
            scores = list(sequence.scores)
            if sequence.logprobs == NO_LOGPROBS:
                assert not scores
            else:
                whole = prompt + output
                assert scores == self.model.scores_alone(whole, len(prompt), sequence.logprobs)

    def assert_all_given_back(self):
        pool = self.scheduler.pool
        assert (pool.held, pool.free + pool.cached) == (0, pool.total)
        assert sorted(self.scheduler.free_slots) == list(range(self.capacity.slots))
        line = self.scheduler.waiting
        assert not any([line, line.ready, line.ranked, line.resuming, line.by_client, line._shares])
        if policy := self.scheduler.snapshots:
            assert policy.pool.free + policy.pool.cached == policy.pool.total

    def _check_writes(self, step):
        """No span writes a block that its seat has indexed, or that another seat reads."""
        seats = self.scheduler.running.values()
        for span in step.spans:
            written = set(span.blocks[span.start // BLOCK_SIZE :])
            for seat in seats:
                end = seat.indexed_blocks if seat.slot == span.slot else None
                assert written.isdisjoint(seat.blocks[:end])

    def _check_accounts(self):
        """Exactly the blocks and slots of seats and of steps in flight are taken."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        for seat in scheduler.running.values():
            # A block is offered to others only once its last token is really written.
            for index, block in enumerate(seat.blocks[: seat.indexed_blocks], 1):
                written, _ = self.model.kv[block, BLOCK_SIZE - 1]
                assert written == seat.sequence.tokens[index * BLOCK_SIZE - 1]
        users = [*scheduler.running.values(), *(s for step in self.in_flight for s in step.spans)]
        # A seat may have been given its next block just before it was preempted.
        leaving = [*scheduler._seating.draining]
        assert {seat.slot for seat in leaving} <= {user.slot for user in users}
        assert pool.held == len({block for user in users + leaving for block in user.blocks})
        assert pool.held + pool.cached + pool.free == pool.total
        slots = [*{user.slot for user in users}, *scheduler.free_slots]
        assert sorted(slots) == list(range(self.capacity.slots))
        if policy := scheduler.snapshots:
            snapshots = policy.pool
            named = {use.snapshot for s in self.in_flight for use in (*s.restores, *s.saves)}
            assert len(named) <= snapshots.held
            assert self.in_flight or not snapshots.held
            assert snapshots.held + snapshots.cached + snapshots.free == snapshots.total

"""A model without weights that shows any mistake in its inputs, and a device that is a clock."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass
from unittest.mock import patch

import anyio
import numpy as np
from anyio.lowlevel import checkpoint

from headrace.backends.cpu.device import CpuDevice
from headrace.backends.device import Landed
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.sampler.rows import DRAW, NO_LOGPROBS, Masks, Samples, Scores
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import FED_BACK

FAIL = "fail"
"""In a script, a row whose logits are not finite."""

# Unscripted tokens are never special ones, so only a script ends a request with EOS.
TOKENS = range(3, 103)
_UNWRITTEN = (0, 0)


@dataclass
class _Slot:
    settings: Settings
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    last_token: int = 0


class FakeGrammar:
    """What it allows follows from every token it was given, so a stale mask changes the output."""

    words, error = 4, None

    def __init__(self, length):
        self.length, self.tokens = length, ()

    @property
    def is_complete(self):
        return len(self.tokens) == self.length

    def copy(self):
        return FakeGrammar(self.length)

    def close(self):
        pass

    def advance(self, token_id):
        self.tokens += (token_id,)

    def allowed(self, unwanted):
        return [token for token in TOKENS[hash(self.tokens) % 5 :: 5] if token not in unwanted]


def fake_masks(constraints):
    allowed = np.zeros((len(constraints), 32 * FakeGrammar.words), bool)
    for row, (_, grammar, unwanted) in zip(allowed, constraints, strict=True):
        row[grammar.allowed(unwanted)] = True
    bits = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    return Masks([each.row for each in constraints], bits)


class FakeStates:
    """The recurrent state of each slot, and the snapshots. It checks what a step may ask."""

    def __init__(self, snapshots):
        self._total = snapshots
        self._live, self._snapshots, self._saves = {}, {}, {}

    def begin(self, step):
        assert not self._saves, "the last step named a token that it did not have"
        restored, saved = dict(step.restores), [save.snapshot for save in step.saves]
        self._saves = dict(step.saves)
        assert list(step.saves) == sorted(self._saves.items())
        assert len(restored) == len(step.restores)
        assert len(set(saved) - set(restored.values())) == len(saved)
        assert all(0 <= snapshot < self._total for snapshot in saved)
        for span in step.spans:
            if not span.start:
                self._live[span.slot] = ()
            elif span.slot in restored:
                self._live[span.slot] = self._snapshots[restored.pop(span.slot)]
        assert not restored

    def advance(self, slot, position, token, index_in_step):
        cells = list(self._live.get(slot, [_UNWRITTEN]))
        _extend(cells, token)
        self._live[slot] = (cells[-1],)
        if index_in_step in self._saves:
            assert position % BLOCK_SIZE == BLOCK_SIZE - 1
            self._snapshots[self._saves.pop(index_in_step)] = self._live[slot]
        return cells[-1][1]


class FakeModel:
    """Its next token is a hash of what the sequence's blocks and its slot really hold.

    `scripts` maps a prompt to the tokens that follow it. When those run out, hashing takes over.
    With a number of `snapshots`, it also has recurrent state, which enters that hash.
    """

    def __init__(self, scripts=None, snapshots=None):
        self.scripts = scripts or {}
        self._states = None if snapshots is None else FakeStates(snapshots)
        self.kv = {}
        """(block, offset) to a token and, as in a real cache, a trace of those before it."""
        self._slots = {}
        self._logits = []

    def forward(self, step):
        contexts, states = [], self._states
        if states:
            states.begin(step)
        else:
            assert (step.restores, step.saves) == ((), ())
        for span in step.spans:
            places = [
                (span.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE)
                for position in range(span.start + len(span.token_ids))
            ]
            cells = [self.kv.get(place, _UNWRITTEN) for place in places[: span.start]]
            for place, token in zip(places[span.start :], span.token_ids, strict=True):
                token = self._slots[span.slot].last_token if token == FED_BACK else token
                _extend(cells, token)
                if states:
                    state = states.advance(span.slot, len(cells) - 1, token, len(contexts))
                    # Both trace the same tokens, so only a wrong state changes the outputs.
                    if state != cells[-1][1]:
                        cells[-1] = (token, hash((cells[-1], state)))
                self.kv[place] = cells[-1]
                contexts.append((cells, len(cells)))
        self._logits = [cells[:end] for cells, end in map(contexts.__getitem__, step.logit_tokens)]

    def sample(self, step, masks=None):
        permitted = {
            row: np.unpackbits(bits.view(np.uint8), bitorder="little").nonzero()[0].tolist()
            for row, bits in (zip(masks.rows, masks.bits, strict=True) if masks else ())
        }
        for setup in step.setups:
            self._slots[setup.slot] = _Slot(setup.settings, (*setup.prompt,), (*setup.output,))
        token_ids, failed, scores = [], set(), {}
        for index, (row, cells) in enumerate(zip(step.rows, self._logits, strict=True)):
            assert row.position == len(cells)
            token, slot = row.target, self._slots[row.slot]
            if token == DRAW:
                token = self._draw(cells, slot, row.ban_stop_tokens, permitted.get(index))
            if token == FAIL:
                failed.add(index)
                token = 0
            token_ids.append(token)
            if row.alternatives != NO_LOGPROBS:
                scores[index] = _scores(cells, token, row.alternatives)
        return Samples(token_ids, frozenset(failed), scores)

    def run(self, step):
        self.forward(step)
        return self.sample(step, fake_masks(step.constraints) if step.constraints else None)

    def output_alone(self, sequence):
        """What the sequence should generate, worked out with no scheduler and no blocks."""
        prompt, output = tuple(sequence.tokens[: sequence.prompt_length]), []
        cells, slot = _cells_of(prompt), _Slot(sequence.settings, prompt, ())
        grammar, stops = (
            sequence.grammar and sequence.grammar.copy(),
            sequence.settings.stop_token_ids,
        )
        while len(output) < sequence.max_tokens and not (grammar and grammar.is_complete):
            too_short = len(output) < sequence.min_tokens
            permitted = grammar and grammar.allowed(stops if too_short else ())
            output.append(self._draw(cells, slot, too_short, permitted))
            if output[-1] in stops or output[-1] == FAIL:
                break
            if grammar:
                grammar.advance(output[-1])
            _extend(cells, output[-1])
        return output

    def scores_alone(self, tokens, start, alternatives):
        """The scores that `tokens[start:]` should get."""
        cells = _cells_of(tokens)
        return [_scores(cells[:at], tokens[at], alternatives) for at in range(start, len(tokens))]

    def _draw(self, cells, slot, ban_stop_tokens, permitted):
        settings = slot.settings
        token = self._scripted(tuple(token for token, _ in cells))
        if token is None:
            history = (slot.prompt, slot.output) if settings.has_penalties else ()
            noise = settings.noise_key if settings.temperature else 0
            banned = settings.stop_token_ids if ban_stop_tokens else ()
            allowed = [token for token in TOKENS if token not in banned] if banned else TOKENS
            allowed = allowed if permitted is None else permitted or [FAIL]
            token = allowed[hash((*cells, history, noise)) % len(allowed)]
        slot.last_token = 0 if token == FAIL else token
        slot.output += (slot.last_token,)
        return token

    def _scripted(self, tokens):
        for prompt, output in self.scripts.items():
            if tokens[: len(prompt)] == prompt and len(tokens) - len(prompt) < len(output):
                return output[len(tokens) - len(prompt)]
        return None


def _extend(cells, token):
    cells.append((token, hash((*cells[-1:], token))))


def _cells_of(tokens):
    cells = []
    for token in tokens:
        _extend(cells, token)
    return cells


def _scores(cells, token, alternatives):
    logprob = -(hash((*cells, token)) % 2**20) / 2**16
    return Scores(logprob, 1, [(TOKENS[rank], logprob - rank) for rank in range(alternatives)])


class FakeDevice:
    """A step ends at max(now, the previous step's end) + `step_seconds`, if the gate lets it."""

    description = "fake"

    def __init__(
        self, scripts=None, *, blocks=256, slots=8, step_tokens=64, snapshots=None, step_seconds=0.0
    ):
        self.model = FakeModel(scripts, snapshots)
        self.capacity = Capacity(blocks, slots, step_tokens, snapshots)
        self.calls = []
        """("forward" or "sample", the step), in the order they were queued."""
        self.most_in_flight = 0
        self.closed = False
        self._step_seconds = step_seconds
        self._landings = deque()
        self._in_flight = 0
        self._started = self._busy_until = 0.0
        self._passes = math.inf
        self._gate_moved = None
        self._failure = None

    def install(self, monkeypatch):
        """Engines opened from now on run on this device."""
        monkeypatch.setattr("headrace.loading.open_device", lambda *_: self)
        return self

    def hold(self, after=0):
        """Let this many more steps land, and keep the rest in flight."""
        self._passes = after
        if self._gate_moved:
            self._gate_moved.set()

    def release(self):
        self.hold(after=math.inf)

    def fail(self, error):
        """The next step to land raises this."""
        self._failure = error
        self.release()

    def enqueue_forward(self, step):
        self.calls.append(("forward", step))
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        self._started = max(time.monotonic(), self._busy_until)
        self._busy_until = self._started + self._step_seconds
        self.model.forward(step)

    def enqueue_sample(self, step, masks=None):
        self.calls.append(("sample", step))
        self._landings.append(
            Landed(self.model.sample(step, masks), self._started, self._busy_until)
        )

    async def receive(self):
        await checkpoint()
        while not self._passes:
            self._gate_moved = anyio.Event()
            await self._gate_moved.wait()
        self._passes -= 1
        if self._failure:
            raise self._failure
        landed = self._landings.popleft()
        if (remaining := landed.finished - time.monotonic()) > 0:
            await anyio.sleep(remaining)
        self._in_flight -= 1
        return landed

    def close(self):
        self.closed = True


async def until(condition):
    """The deadline only turns a hang into a failure."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


async def until_still(source=None):
    """Turn the loop until no step lands any more. With no timers set, all tasks then wait."""
    steps = -1
    while steps != (steps := source.stats().steps if source else 0):
        for _ in range(20):
            await checkpoint()


async def until_idle(engine):
    """Wait for the last steps to land, which must give every block back."""
    await until(lambda: not engine.stats().held_blocks)
    stats = engine.stats()
    assert (stats.running, stats.waiting) == (0, 0)
    assert stats.free_blocks + stats.cached_blocks == stats.total_blocks


async def together(engine, requests):
    """Results from an idle CPU engine, on which no step lands until all have arrived, in order."""
    all_arrived, receive, tasks = anyio.Event(), CpuDevice.receive, []

    async def held_receive(device):
        await all_arrived.wait()
        return await receive(device)

    def sequences():
        return engine.stats().running + engine.stats().waiting

    with patch.object(CpuDevice, "receive", held_receive):
        for request in requests:
            before = sequences()
            tasks.append(asyncio.create_task(engine.generate(*request)))
            await until(lambda before=before: sequences() > before or tasks[-1].done())
        all_arrived.set()
    return await asyncio.gather(*tasks)

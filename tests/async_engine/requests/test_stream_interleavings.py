"""The real pipeline and streams, one turn of the loop at a time, with readers that do anything."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from headrace import GenerationError, SamplingParams
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.chat.tokenizer import Tokenizer
from headrace.loading import LoadedModel
from headrace.pipeline import Pipeline
from headrace.requests.local_stream import LocalStream
from headrace.sampler.rows import NO_LOGPROBS
from tests.support.admission import admit
from tests.support.fake_device import FAIL, TOKENS, FakeDevice, FakeGrammar, fake_masks, until_still

BLOCKS = 4
ROOM = BLOCKS * BLOCK_SIZE
MOST_UNREAD = 4
# Every token here is one ASCII byte, so that a position in the text is a position in the ids.
LOOP = (70, 71, 72, 73)
SCRIPTS = {LOOP * 3: LOOP * 6, (9,) * 15: (9,) * 20, (8,) * 15: (40, 41, FAIL)}
STOP_TOKENS = tuple(TOKENS[::16])

prompts = st.sampled_from([*SCRIPTS, *SCRIPTS, *(tuple(TOKENS[:n]) for n in (1, 15, 16, 17, 33))])
requests = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([24, 6, ROOM, 0, 1]),
        "n": st.sampled_from([1, 1, 2]),
        "seed": st.integers(0, 1),
        "frequency_penalty": st.sampled_from([0.0, 0.0, 1.0]),
        "stop_token_ids": st.sampled_from([(), STOP_TOKENS]),
        "logprobs": st.sampled_from([None, 1]),
        "json_object": st.sampled_from([False, False, True]),
    }
)
windows = st.sampled_from([None, None, 1, 3])
stop_places = st.sampled_from([None, None, 0, 2, 9])
arrivals = st.tuples(prompts, requests, windows, stop_places, st.booleans())
anyone = st.integers(0, 4)


class Reader:
    def __init__(self, stream, choices, wanted, window):
        self.stream, self.wanted = stream, wanted
        self.sequences = [choice.sequence for choice in choices]
        self.allowance = window or ROOM
        self.deltas = [[] for _ in choices]
        self.aborted, self.ending, self.task = False, None, None

    async def read(self, once):
        try:
            async for delta in self.stream:
                self.deltas[delta.index].append(delta)
                if once:
                    return
            self.ending = "over"
        except GenerationError:
            self.ending = "error"

    def check(self, model):
        for sequence, deltas, (ids, text) in zip(
            self.sequences, self.deltas, self.wanted, strict=True
        ):
            got = [token for delta in deltas for token in delta.token_ids]
            got_text = "".join(delta.text for delta in deltas)
            assert got == ids[: len(got)]
            assert len(got) <= self.allowance
            assert not any(delta.finish_reason for delta in deltas[:-1])
            end = deltas[-1].finish_reason if deltas else None
            # An abort gives out what was held back as the possible start of a stop string.
            assert got_text == _text(got) if end == "abort" else text.startswith(got_text)
            if end in ("stop", "length"):
                assert (got, got_text) == (ids, text)
            elif end == "abort":
                assert self.aborted
            elif self.ending:
                assert (self.ending, ids[-1]) == ("error", FAIL)
            else:
                assert len(got) == self.allowance, "it stands still though it has credit"
            if sequence.logprobs != NO_LOGPROBS:
                scores = [each.logprob for delta in deltas for each in delta.logprobs]
                prompt = sequence.tokens[: sequence.prompt_length]
                alone = model.scores_alone(prompt + got, len(prompt), 0)
                assert scores == [each.logprob for each in alone]


async def in_two_turns(function, *arguments, **_):
    """In place of a thread, whose timing no seed could repeat."""
    await asyncio.sleep(0)
    result = function(*arguments)
    await asyncio.sleep(0)
    return result


class Interleavings(RuleBasedStateMachine):
    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer, self.readers, self.stages = tokenizer, [], None
        self.exits = ExitStack()
        self.loop = self.exits.enter_context(asyncio.Runner()).get_loop()
        self.exits.enter_context(patch("anyio.to_thread.run_sync", in_two_turns))
        self.exits.enter_context(
            patch("headrace.sampler.mask_thread._masks", lambda _, rows: fake_masks(rows))
        )
        self.exits.enter_context(
            patch("headrace.requests.local_stream.MAX_UNREAD_TOKENS", MOST_UNREAD)
        )

    @initialize(
        slots=st.sampled_from([8, 2, 1]),
        step_tokens=st.sampled_from([64, 17, 5]),
        overlap=st.sampled_from([True, True, False]),
        speculate=st.booleans(),
        visits=st.sampled_from([1, 4]),
        first=st.lists(arrivals, min_size=2, max_size=3),
    )
    def start(self, slots, step_tokens, overlap, speculate, visits, first):
        self.exits.enter_context(patch("headrace.requests.waker.VISITS_PER_TURN", visits))

        async def build():
            return Pipeline(self.device, overlap=overlap, speculate=speculate)

        self.device = FakeDevice(SCRIPTS, blocks=BLOCKS, slots=slots, step_tokens=step_tokens)
        self.device.hold()
        grammars = SimpleNamespace(compile=lambda *_: FakeGrammar(12))
        self.model = LoadedModel(
            self.device, self.tokenizer, 128, ROOM, SamplingParams(), frozenset(), grammars
        )
        self.pipeline = self.loop.run_until_complete(build())
        self.stages = self.loop.create_task(self.pipeline.run())
        for arrival in first:
            self.arrive(arrival)

    @rule(arrival=arrivals)
    def arrive(self, arrival):
        prompt, fields, window, stop_place, eager = arrival
        fields = fields | {"max_tokens": min(fields["max_tokens"], ROOM - len(prompt))}
        _, choices = admit(self.model, prompt, SamplingParams(**fields))
        alone = [self.device.model.output_alone(each.sequence) for each in choices]
        # A stop string that the first choice is bound to write, over two tokens.
        stop = "" if stop_place is None else _text(alone[0][stop_place : stop_place + 2])
        params = SamplingParams(**fields, stop=stop or ())
        wanted = [_cut(ids, params.stop_token_ids, stop) for ids in alone]
        token_ids, choices = admit(self.model, prompt, params, window)
        stream = LocalStream(self.pipeline.scheduler, self.pipeline.waker, token_ids, choices)
        stream.start()
        self.readers.append(Reader(stream, choices, wanted, window))
        if eager:
            self.read(0, once=False)

    @rule(who=anyone, once=st.booleans())
    def read(self, who, once):
        self.cancel_read(who)
        reader = self._pick(who)
        reader.task = self.loop.create_task(reader.read(once))

    @rule(who=anyone)
    def cancel_read(self, who):
        if task := self._pick(who).task:
            task.cancel()

    @rule(who=anyone)
    def abort(self, who):
        self._pick(who).aborted = True
        self._pick(who).stream.abort()

    @rule(who=anyone, tokens=st.sampled_from([1, 2, 7]))
    def credit(self, who, tokens):
        self._pick(who).allowance += tokens
        self._pick(who).stream.credit(tokens)

    @rule(steps=st.sampled_from([1, 2, 0, 6]), turns=st.sampled_from([1, 2, 3, 5, 8, 13, 40]))
    def turn(self, steps, turns):
        self.device.hold(after=steps)
        for _ in range(turns):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()

    @rule()
    def run_until_still(self):
        self.device.release()
        self.loop.run_until_complete(asyncio.wait_for(until_still(self.pipeline.monitor), 30))
        assert not self.stages.done(), self.stages.exception()

    def teardown(self):
        with self.exits:
            if self.stages:
                self._finish()

    def _finish(self):
        everyone = range(len(self.readers))
        for who in everyone:
            self.read(who, once=False)
        self.run_until_still()
        for who in everyone:
            self._pick(who).check(self.device.model)
            self.credit(who, ROOM)
        self.run_until_still()
        for reader in self.readers:
            assert reader.ending
            reader.check(self.device.model)
        stats = self.pipeline.monitor.stats()
        assert (stats.running, stats.waiting, stats.held_blocks) == (0, 0, 0)
        assert stats.free_blocks + stats.cached_blocks == BLOCKS
        assert len(set(self.pipeline.scheduler.free_slots)) == self.device.capacity.slots
        assert not self.pipeline.waker.receivers
        assert self.device.most_in_flight <= 2

    def _pick(self, who):
        return self.readers[~who % len(self.readers)]


def _text(ids):
    return "".join(chr(token - TOKENS[0]) for token in ids if token != FAIL)


def _cut(ids, stop_token_ids, stop):
    """The ids and the text that the reader should get."""
    text = _text(token for token in ids if token not in stop_token_ids)
    if stop and (at := text.find(stop)) >= 0:
        return ids[: at + len(stop)], text[:at]
    return ids, text


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer.load(tiny_llama)


def test_every_request_ends_once_with_what_it_would_get_alone(tokenizer):
    quick = settings(max_examples=120, stateful_step_count=25)
    run_state_machine_as_test(lambda: Interleavings(tokenizer), settings=quick)

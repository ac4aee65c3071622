"""The four stages, on a device that is a clock."""

import itertools
from contextlib import asynccontextmanager

import anyio
import pytest

from headrace.pipeline import Pipeline
from headrace.requests.waker import VISITS_PER_TURN
from headrace.scheduling.sequence import TokenSequence
from tests.support.fake_device import FakeDevice, FakeGrammar, fake_masks, until, until_still
from tests.support.scheduler_driver import prompt_of

pytestmark = pytest.mark.anyio

CROWD = 16 * VISITS_PER_TURN


@asynccontextmanager
async def running(pipeline):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pipeline.run)
        yield pipeline
        tasks.cancel_scope.cancel()


def add(pipeline, sequence, receiver):
    pipeline.waker.receivers[sequence] = receiver
    pipeline.scheduler.add(sequence)


def remove(pipeline, sequence):
    del pipeline.waker.receivers[sequence]
    pipeline.scheduler.abort(sequence.key)


async def generate_three(pipeline, device):
    sequences = [TokenSequence(key, list(prompt_of(30, key)), 8 + key) for key in range(3)]
    heard = {}
    async with running(pipeline):
        for each in sequences:
            add(pipeline, each, lambda s=each: s.end and heard.setdefault(s, s.tokens[30:]))
        await until(lambda: len(heard) == 3)
    assert heard == {each: device.model.output_alone(each) for each in sequences}


class DawdlingPipeline(Pipeline):
    async def _sample(self, inbox, outbox):
        class SlowInbox:
            async def get(self):
                step = await inbox.get()
                await until_still()  # Forward gets every chance to run ahead.
                return step

        await super()._sample(SlowInbox(), outbox)


async def test_forward_waits_for_a_sample_stage_that_dawdles():
    device = FakeDevice()
    await generate_three(DawdlingPipeline(device), device)
    steps = [step for kind, step in device.calls if kind == "forward"]
    assert device.calls == [(kind, step) for step in steps for kind in ("forward", "sample")]


@pytest.mark.parametrize(("overlap", "in_flight"), [(True, 2), (False, 1)])
async def test_steps_in_flight_are_limited_and_the_tokens_the_same(overlap, in_flight):
    device = FakeDevice(step_seconds=0.001)
    await generate_three(Pipeline(device, overlap=overlap), device)
    assert device.most_in_flight == in_flight


@pytest.mark.parametrize(("overlap", "in_flight"), [(True, 2), (False, 1)])
async def test_each_step_that_lands_makes_room_for_exactly_one_more(overlap, in_flight):
    device = FakeDevice()
    device.hold()
    async with running(Pipeline(device, overlap=overlap)) as pipeline:
        add(pipeline, TokenSequence(0, [5, 6], 20), lambda: None)
        for landed in range(4):
            await until_still(pipeline.monitor)
            assert (pipeline.monitor.stats().steps, len(device.calls)) == (
                landed,
                2 * (landed + in_flight),
            )
            device.hold(after=1)


async def test_an_idle_pipeline_sleeps_until_work_arrives():
    device = FakeDevice()
    async with running(Pipeline(device)) as pipeline:
        with anyio.fail_after(30):
            await anyio.wait_all_tasks_blocked()
        assert not device.calls
        add(pipeline, TokenSequence(0, [5, 6], 3), lambda: None)
        await until(lambda: pipeline.monitor.stats().steps == 3)
        assert pipeline.monitor.stats().computed_tokens == 4


async def test_a_sequence_removed_by_a_neighbours_receiver_hears_no_more_of_that_step():
    first, second = TokenSequence(0, [5], 5), TokenSequence(1, [6], 5)
    heard, calls = [], itertools.count()
    async with running(Pipeline(FakeDevice())) as pipeline:
        add(pipeline, first, lambda: next(calls) == 2 and remove(pipeline, second))
        add(pipeline, second, lambda: heard.append(second.tokens[-1]))
        await until(lambda: pipeline.monitor.stats().steps == 5)
    assert (len(heard), len(second.tokens)) == (2, 1 + 3)


async def test_a_grammar_that_waits_for_the_step_in_flight_holds_up_no_output():
    crowd = [TokenSequence(key, [5 + key], 9) for key in range(5 * VISITS_PER_TURN)]
    device, heard = FakeDevice(slots=64), {}
    device.hold(after=1)
    async with running(Pipeline(device)) as pipeline:
        for each in crowd:
            add(pipeline, each, lambda s=each: heard.update({s: len(s.tokens) - 1}))
        await until_still(pipeline.monitor)
        add(pipeline, TokenSequence(99, [4], 9, grammar=FakeGrammar(5)), lambda: None)
        device.hold(after=1)
        await until_still(pipeline.monitor)
        assert heard == dict.fromkeys(crowd, 2)


async def visits_while_steps_land(pipeline, device, **fields):
    """Step 2 lands early in the round of step 1. Gives each visit's steps landed and queued."""
    visits = []

    def visit():
        visits.append((pipeline.monitor.stats().steps, len(device.calls) // 2))
        if len(visits) == 3 * VISITS_PER_TURN:
            device.hold(after=1)

    device.hold(after=1)
    async with running(pipeline):
        for key in range(CROWD):
            add(pipeline, TokenSequence(key, [5 + key], 9, **fields), visit)
        await until(lambda: len(visits) >= CROWD)
    return visits


async def test_readers_give_way_until_the_next_step_is_queued():
    device = FakeDevice(slots=CROWD)
    visits = await visits_while_steps_land(Pipeline(device), device)
    assert {queued for landed, queued in visits if landed == 2} == {4}


async def test_without_overlap_a_whole_crowd_is_visited_before_the_next_step():
    device = FakeDevice(slots=CROWD)
    visits = await visits_while_steps_land(Pipeline(device, overlap=False), device)
    assert visits[:CROWD] == [(1, 1)] * CROWD


async def test_a_round_of_visits_goes_on_while_masks_are_made(monkeypatch):
    calls = itertools.count()

    async def make(_, constraints):
        return fake_masks(constraints) if next(calls) < 2 else await anyio.sleep_forever()

    monkeypatch.setattr("headrace.pipeline.MaskThread.make", make)
    device = FakeDevice(slots=CROWD)
    visits = await visits_while_steps_land(Pipeline(device), device, grammar=FakeGrammar(99))
    assert visits[-1] == (2, 2)

"""Many readers cannot keep the stages from the loop."""

from functools import partial

import anyio
import pytest
from anyio.lowlevel import checkpoint

from headrace import AsyncEngine, EngineError, SamplingParams
from headrace.requests.waker import VISITS_PER_TURN, Waker
from headrace.scheduling.plan import Gains
from tests.support.fake_device import FakeDevice, until

pytestmark = pytest.mark.anyio

CROWD = 20 * VISITS_PER_TURN


def crowded_waker():
    waker, visited = Waker(), []
    waker.receivers = {key: partial(visited.append, key) for key in range(2 * CROWD)}
    return waker, visited


def test_streams_are_visited_in_turns_however_often_they_gain():
    waker, visited = crowded_waker()
    for turn in range(1, 41):
        waker.note(Gains([], list(range(CROWD))))
        waker.visit_some()
        assert len(visited) == turn * VISITS_PER_TURN
    assert visited == 2 * list(range(CROWD))


def test_a_first_or_last_token_does_not_wait_for_the_round_and_does_not_stop_it():
    waker, visited = crowded_waker()
    waker.note(Gains([], list(range(CROWD))))
    waker.visit_some()
    waker.note(Gains(list(range(CROWD, 2 * CROWD)), []))
    waker.visit_some()
    assert {CROWD, VISITS_PER_TURN} <= set(visited)


@pytest.mark.parametrize("fails", [False, True])
async def test_crowd_gets_every_token_in_fewer_deltas_or_else_the_failure(
    tiny_llama, monkeypatch, fails
):
    device = FakeDevice(slots=CROWD, blocks=2 * CROWD, step_tokens=CROWD).install(monkeypatch)
    params, outcomes = SamplingParams(temperature=0, max_tokens=20), []

    async def read(engine):
        try:
            async with engine.stream([5], params) as stream:
                outcomes.append([delta.token_ids async for delta in stream])
        except EngineError as error:
            outcomes.append(error)

    async with AsyncEngine(tiny_llama) as engine:
        alone = (await engine.generate([5], params)).token_ids
        device.hold()
        async with anyio.create_task_group() as tasks:
            for _ in range(CROWD):
                tasks.start_soon(read, engine)
            await until(lambda: engine.stats().running + engine.stats().waiting == CROWD)
            device.release()
            while fails and engine.stats().steps < 26:
                await checkpoint()
            if fails:
                device.fail(RuntimeError("broken"))

    if fails:
        assert [type(outcome) for outcome in outcomes] == [EngineError] * CROWD
    else:
        assert [[t for ids in outcome for t in ids] for outcome in outcomes] == [alone] * CROWD
        assert sum(map(len, outcomes)) < CROWD * 20

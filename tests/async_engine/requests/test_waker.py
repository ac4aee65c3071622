"""Many readers cannot keep the stages from the loop."""

import anyio
import pytest
from anyio.lowlevel import checkpoint

from headrace import AsyncEngine, EngineError, SamplingParams
from headrace.requests.waker import READERS_PER_TURN, Waker
from tests.support.fake_device import FakeDevice, until

pytestmark = pytest.mark.anyio

CROWD = 10 * READERS_PER_TURN


async def test_readers_wake_in_order_and_a_few_in_each_turn():
    waker, readers, woken = Waker(), [anyio.Event() for _ in range(CROWD)], [0]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(waker.run)
        for reader in readers:
            waker.wake_soon(reader)
        while woken[-1] < CROWD:
            await checkpoint()
            woken.append(sum(reader.is_set() for reader in readers))
            assert all(reader.is_set() for reader in readers[: woken[-1]])
            assert woken[-1] - woken[-2] <= READERS_PER_TURN
        tasks.cancel_scope.cancel()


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


async def test_a_reader_that_is_due_while_the_other_stages_still_stop_is_woken():
    waker, reader = Waker(), anyio.Event()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await waker.run()
    waker.wake_soon(reader)
    assert reader.is_set()

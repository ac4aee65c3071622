"""A short soak on the fake device, of a sound server and of one with planted bugs."""

from functools import partial

import pytest

from headrace.load_tests.soak import __main__ as command
from headrace.load_tests.soak.crowd import Crowd
from headrace.load_tests.soak.memory import Reading, memory_faults
from headrace.load_tests.soak.replies import BadReply, Reply
from headrace.load_tests.soak.server import watched_server
from headrace.load_tests.soak.sockets import SocketLoad, share_kept
from tests.support import SMOLLM

PLANTED_BUGS = """
import traceback
import numpy
from headrace.backends.clock import ClockDevice
from headrace.cache.block_pool import BlockPool
from headrace.load_tests.soak.launcher import main

sample, release, releases = ClockDevice.enqueue_sample, BlockPool.release, []

def sample_by_batch(self, step, masks=None):
    self._ordinary = numpy.arange(1000 + (len(step.rows) > 1), 2000)
    sample(self, step, masks)

def forget_the_first_release(self, *args):
    if releases:
        return release(self, *args)
    releases.append(args)
    try:
        raise RuntimeError("planted")
    except RuntimeError:
        traceback.print_exc()

ClockDevice.enqueue_sample, BlockPool.release = sample_by_batch, forget_the_first_release
main()
"""

SLOW_START = """
import time
from headrace.load_tests.soak.launcher import main
from headrace.pipeline import Pipeline

run = Pipeline.run

async def run_late(self):
    time.sleep(1)  # After the log says ready, and before the stages' tasks exist.
    await run(self)

Pipeline.run = run_late
main()
"""


@pytest.mark.anyio
async def test_the_first_count_of_tasks_includes_those_that_are_still_starting():
    async with watched_server(SMOLLM, ["--device", "fake:0"], ["-c", SLOW_START]) as server:
        assert await server.leaks((await server.counts()).tasks) == []


@pytest.mark.anyio
async def test_a_sound_server_passes():
    async with watched_server(SMOLLM, ["--device", "fake:0"]) as server:
        idle_tasks = (await server.counts()).tasks
        crowd = Crowd(server, seconds=2, seed=0, fills_pool=False)
        await crowd.run()
        assert crowd.faults == []
        assert len(crowd.visits) == 5
        assert await server.leaks(idle_tasks) == []

        # It raises if a token is lost, or if the stalled readers' streams are not paused.
        await share_kept(server, SocketLoad(sockets=40, stalled=3, tokens=10, pairs=1))
        assert await server.leaks(idle_tasks) + await server.stop() == []


def test_planted_bugs_are_each_reported(monkeypatch, capsys):
    monkeypatch.setattr("headrace.load_tests.soak.server.SETTLE_SECONDS", 0.2)
    monkeypatch.setattr(command, "soak", partial(command.soak, launcher=["-c", PLANTED_BUGS]))
    assert command.main(["--model", SMOLLM, "--device", "fake:1", "--minutes", "0.02"]) == 1
    printed = capsys.readouterr().out
    assert "in the crowd but" in printed
    assert "FAILED: blocks leaked" in printed
    assert "RuntimeError: planted" in printed


def test_memory_may_grow_only_while_the_pool_and_the_store_fill():
    def readings(mebibytes, full_from):
        return [Reading(i, size * 2**20, i >= full_from) for i, size in enumerate(mebibytes)]

    assert memory_faults(readings([100, 200, 300, *[400, 401] * 5], full_from=3)) == []
    assert memory_faults(readings(range(400, 460, 5), full_from=3)) == ["memory grew by 15.0 MiB"]
    assert "run longer" in memory_faults(readings([400] * 12, full_from=9))[0]


def test_a_missing_event_or_token_is_noticed():
    def delta(number):
        return {"type": "delta", "sequence_number": number, "delta": "a", "token_ids": [7]}

    reply = Reply()
    reply.add_event(delta(0))
    with pytest.raises(BadReply, match="event 2 came in place of 1"):
        reply.add_event(delta(2))
    response = {"status": "completed", "usage": {"output_tokens": 2}}
    with pytest.raises(BadReply, match="1 of 2 tokens"):
        reply.add_event({"type": "response.completed", "sequence_number": 1, "response": response})

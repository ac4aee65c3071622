import statistics
import time
from itertools import islice, pairwise
from random import Random

import anyio
import pytest
from aiohttp import web

from headrace.load_tests.generator import Load, run_load
from headrace.load_tests.summary import LatencyLimits, summarize
from tests.load_tests.mocks import WHOLE_REPLY, conversations, run_against

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("concurrency", [1, 100])
async def test_a_stall_shows_in_the_latency_of_every_arrival_that_it_delayed(concurrency):
    stall = []

    async def handler(_):
        if not stall:
            time.sleep(0.2)  # Holds up the client's loop too, so requests also leave late.
            stall.append(time.monotonic())
        return web.Response(body=WHOLE_REPLY)

    run = await run_against(handler, conversations=20, concurrency=concurrency, rate=200)

    # The plan has all 20 within the stall. Timed from their sending, most would begin after it.
    assert len(run.exchanges) == 20
    for exchange in run.exchanges:
        assert exchange.first_token_seconds >= stall[0] - exchange.planned > 0


async def test_arrivals_are_exponential_at_the_rate_asked_for():
    async def target(_):
        pass

    load = Load(conversations=2000, concurrency=10, rate=50_000)
    run = await run_load(target, conversations(), load, random=Random(0))
    waits = [b.planned - a.planned for a, b in pairwise(run.exchanges)]
    assert statistics.mean(waits) == pytest.approx(1 / 50_000, rel=0.1)
    assert statistics.stdev(waits) == pytest.approx(1 / 50_000, rel=0.1)


async def test_fixed_concurrency_is_reached_and_never_passed():
    running, levels = set(), []

    async def target(exchange):
        running.add(id(exchange))
        levels.append(len(running))
        await anyio.sleep(0.002)
        running.remove(id(exchange))

    run = await run_load(target, conversations(turns=2), Load(conversations=9, concurrency=3))
    assert (max(levels), len(run.exchanges), run.cut_short) == (3, 18, False)


async def never_answer(_):
    await anyio.sleep_forever()


@pytest.mark.parametrize("api", ["completions", "websocket"])
async def test_a_silent_server_fails_each_request_and_ends_its_conversation(api):
    run = await run_against(never_answer, api, conversations=2, turns=3, request_seconds=0.02)
    assert summarize(run, LatencyLimits()).errors == {"not finished after 0.02 s": 2}


async def test_requests_open_at_the_deadline_are_unfinished_and_not_good():
    run = await run_against(never_answer, conversations=100, concurrency=4, seconds=0.2)
    summary = summarize(run, LatencyLimits())
    assert (summary.cut_short, summary.unfinished, summary.good_share) == (True, 4, 0)


def test_conversations_share_their_prefixes_and_nothing_else():
    made = islice(conversations(shared_prefix=8, prefixes=2, token_ids=True), 6)
    prompts = [tuple(turns[0].prompt) for turns in made]
    assert {len(prompt) for prompt in prompts} == {12}
    assert len({prompt[:8] for prompt in prompts}) == 2
    assert len({prompt[8:] for prompt in prompts}) == 6

"""How long a short turn waits for its first token beside a batch that fills the server."""

import statistics
from collections.abc import AsyncIterator
from itertools import islice
from random import random

import aiohttp
import anyio

from headrace.load_tests.exchange import BenchError, Exchange
from headrace.load_tests.suite.bench import GREEDY, Bench, TableRow, ask, random_ids
from headrace.load_tests.suite.server import Server
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.targets.target import Target
from headrace.load_tests.trace_file import Slice

SEATS, BATCH_PROMPTS, BATCH_PROMPT_TOKENS, BATCH_REPLY_TOKENS = 32, 4000, 64, 128
TURN_TOKENS, TURN_REPLY_TOKENS, TURNS_EACH_REPEAT = 32, 4, 4
_LONGEST_PAUSE_SECONDS = 0.5
_RUNNING = "vllm:num_requests_running"


async def voice(bench: Bench) -> AsyncIterator[TableRow]:
    seats = bench.size(SEATS)
    async with (
        bench.new_server("--max-running", str(seats), traced=True) as server,
        remote(server.url, "websocket") as target,
        aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as http,
        anyio.create_task_group() as tasks,
    ):
        await ask(target, next(random_ids(TURN_TOKENS, 1))[0])  # Opens the socket.
        turns = {"on an idle server": await _turns(bench, target, 0)}
        tasks.start_soon(_run_batch, bench, http)
        while await _running(http) < seats:
            await anyio.sleep(0.05)
        turns["beside a batch, with a better priority"] = await _turns(bench, target, -1)
        turns["beside a batch, with the same priority"] = await _turns(bench, target, 0)
        tasks.cancel_scope.cancel()
    for situation, exchanges in turns.items():
        yield _row(situation, exchanges, server)


async def _run_batch(bench: Bench, http: aiohttp.ClientSession) -> None:
    """It is cancelled long before it could end."""
    shapes = islice(random_ids(bench.size(BATCH_PROMPT_TOKENS), 1), BATCH_PROMPTS)
    prompts = [turns[0].prompt for turns in shapes]
    body = {**GREEDY, "prompt": prompts, "max_tokens": BATCH_REPLY_TOKENS}
    async with http.post("/v1/completions", json=body) as reply:
        raise BenchError(f"the batch ended before the turns did, with status {reply.status}")


async def _running(http: aiohttp.ClientSession) -> float:
    async with http.get("/metrics") as reply:
        lines = (await reply.text()).splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(_RUNNING))


async def _turns(bench: Bench, target: Target, priority: int) -> list[Exchange]:
    conversations = random_ids(TURN_TOKENS, TURN_REPLY_TOKENS, priority=priority)
    exchanges = []
    for turns in islice(conversations, bench.repeats * bench.size(TURNS_EACH_REPEAT)):
        # The batch gets the seat back, and the next turn meets another moment of a step.
        await anyio.sleep(_LONGEST_PAUSE_SECONDS * (1 + random()) / 2)
        exchanges.append(await ask(target, turns[0]))
    return exchanges


def _row(situation: str, exchanges: list[Exchange], server: Server) -> TableRow:
    steps = server.device_steps()
    waits = [1e3 * (each.frame_times[0] - each.planned) for each in exchanges]
    counts = [_steps_ended(steps, each.planned, each.frame_times[0]) for each in exchanges]
    return TableRow(
        f"first token of a {TURN_TOKENS}-token turn {situation}",
        f"{statistics.median(waits):.0f} ms, steps: {statistics.median_high(counts)}",
        f"the longest of {len(waits)}: {max(waits):.0f} ms, steps: {max(counts)}",
    )


def _steps_ended(steps: list[Slice], start: float, end: float) -> int:
    return sum(start < step.finished <= end for step in steps)

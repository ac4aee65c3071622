"""What a second replica adds and what the hop to a replica costs, on fake devices."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median

import psutil

from headrace.load_tests.suite.bench import (
    Bench,
    TableRow,
    random_ids,
    ratio_row,
    run_exactly,
    tokens_per_s,
)
from headrace.load_tests.suite.server import Server
from headrace.load_tests.targets.remote import remote

# A device runs half of the streams at once, so that it is the limit and the host is not.
STREAMS, MAX_RUNNING, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_MILLISECONDS = 64, 32, 32, 400, 10
_LONE_REQUESTS = 16


@dataclass(frozen=True, slots=True)
class _Sample:
    tokens_per_s: float
    cpu_us: float
    first_token_ms: float


async def replicas(bench: Bench) -> AsyncIterator[TableRow]:
    bench = replace(bench, device=f"fake:{STEP_MILLISECONDS}")
    direct = await _samples(bench)
    one = await _samples(bench, "--replicas", "1")
    two = await _samples(bench, "--replicas", "2")

    figure = f"two replicas, {bench.size(STREAMS)} streams, {bench.size(MAX_RUNNING)} to a device"
    rates = [(a.tokens_per_s, b.tokens_per_s) for a, b in zip(two, one, strict=True)]
    yield ratio_row(figure, "tokens/s", "one replica", rates)
    hop = list(zip(one, direct, strict=True))
    costs = [(a.cpu_us, b.cpu_us) for a, b in hop]
    yield ratio_row("CPU per token in all processes, one replica", "µs", "no Ray", costs)
    yield TableRow("the hop's CPU per token", f"{median(a - b for a, b in costs):.1f} µs")
    waits = [(a.first_token_ms, b.first_token_ms) for a, b in hop]
    yield ratio_row("time to first token, one replica", "ms", "no Ray", waits)


async def _samples(bench: Bench, *flags: str) -> list[_Sample]:
    """One server at a time, since Ray's daemons use the CPU even when idle."""
    async with bench.new_server("--max-running", str(bench.size(MAX_RUNNING)), *flags) as server:
        return [await _sample(bench, server) for _ in range(bench.repeats)]


async def _sample(bench: Bench, server: Server) -> _Sample:
    streams, tokens = bench.size(STREAMS), bench.size(OUTPUT_TOKENS)
    async with remote(server.url, "websocket") as target:
        await run_exactly(target, random_ids(PROMPT_TOKENS, 4), streams, streams)  # Opens sockets.
        before = _cpu_seconds(server)
        run = await run_exactly(target, random_ids(PROMPT_TOKENS, tokens), streams, streams)
        spent = _cpu_seconds(server) - before
        lone = await run_exactly(target, random_ids(PROMPT_TOKENS, 4), _LONE_REQUESTS, 1)
    wait = median(each.frame_times[0] - each.planned for each in lone.exchanges)
    return _Sample(tokens_per_s(run), 1e6 * spent / (streams * tokens), 1e3 * wait)


def _cpu_seconds(server: Server) -> float:
    seconds = server.cpu_seconds()
    for child in server.process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system
    return seconds

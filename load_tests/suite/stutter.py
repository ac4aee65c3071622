"""How much eight running streams stutter while a long prompt is read."""

import statistics
import time
from collections.abc import AsyncIterator
from itertools import islice, pairwise

import anyio

from headrace.load_tests.exchange import BenchError, Exchange
from headrace.load_tests.generator import perform
from headrace.load_tests.suite.bench import (
    REQUEST_SECONDS,
    Bench,
    TableRow,
    ask,
    random_ids,
    ratio_row,
    wait_for_frames,
)
from headrace.load_tests.suite.workloads import warm_url
from headrace.load_tests.summary import percentile
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.targets.target import Target

STREAMS, LONG_PROMPT, CALM_TOKENS = 8, 2048, 64


async def stutter(bench: Bench) -> AsyncIterator[TableRow]:
    async with remote(await warm_url(bench), "completions") as target:
        pairs = [await _gaps(bench, target) for _ in range(bench.repeats)]
    figure = (
        f"p99 gap of {STREAMS} streams while a {bench.size(LONG_PROMPT):,}-token prompt arrives"
    )
    yield ratio_row(figure, "ms", "their usual gap", pairs)


async def _gaps(bench: Bench, target: Target) -> tuple[float, float]:
    # Long enough to outlast the prompt even if it is read two tokens a step.
    conversations = islice(random_ids(64, CALM_TOKENS + LONG_PROMPT // 2), STREAMS)
    streams = [Exchange(turns[0], time.monotonic()) for turns in conversations]
    async with anyio.create_task_group() as tasks:
        for stream in streams:
            tasks.start_soon(perform, target, stream, REQUEST_SECONDS)
        await wait_for_frames(streams, bench.size(CALM_TOKENS))
        # One more arrival, in case all of those came at once.
        await wait_for_frames(streams, 1 + max(len(each.frame_times) for each in streams))
        long = await ask(target, next(random_ids(bench.size(LONG_PROMPT), 1))[0])
        # The gaps that span the prompt's last step end with the frame after it.
        await wait_for_frames(streams, 2 + max(len(each.frame_times) for each in streams))
        tasks.cancel_scope.cancel()
    for stream in streams:
        if stream.ended:
            raise BenchError(f"a stream ended before the prompt was read: {stream.error}")
    # A client that lags reads several frames at once, and there is no gap between those.
    spans = [(a, b) for each in streams for a, b in pairwise(each.frame_times) if a < b]
    read = long.ended or long.planned
    usual = statistics.median(b - a for a, b in spans if b <= long.planned)
    during = sorted(b - a for a, b in spans if b > long.planned and a < read)
    return 1e3 * percentile(during, 0.99), 1e3 * usual

"""How long a long prompt waits beside 64 streams, on a fake device with the costs of a GPU."""

import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import islice

import anyio

from headrace.load_tests.exchange import BenchError, Exchange
from headrace.load_tests.generator import perform
from headrace.load_tests.suite.bench import (
    REQUEST_SECONDS,
    Bench,
    TableRow,
    ask,
    random_ids,
    wait_for_frames,
)
from headrace.load_tests.targets.remote import remote

DEVICE = "fake:2+8+0.002"
STREAMS, LONG_PROMPT, STREAM_TOKENS, CALM_FRAMES = 64, 2000, 8000, 16


async def arrival(bench: Bench) -> AsyncIterator[TableRow]:
    bench = replace(bench, device=DEVICE)
    conversations = islice(random_ids(64, STREAM_TOKENS), bench.size(STREAMS))
    streams = [Exchange(turns[0], time.monotonic()) for turns in conversations]
    waits = []
    async with (
        bench.new_server() as server,
        remote(server.url, "completions") as target,
        anyio.create_task_group() as tasks,
    ):
        for stream in streams:
            tasks.start_soon(perform, target, stream, REQUEST_SECONDS)
        for turns in islice(random_ids(bench.size(LONG_PROMPT), 1), bench.repeats):
            await wait_for_frames(streams, CALM_FRAMES + len(streams[0].frame_times))
            if (seconds := (await ask(target, turns[0])).first_token_seconds) is None:
                raise BenchError("a long prompt got no token")
            waits.append(1e3 * seconds)
        ended = [stream for stream in streams if stream.ended]
        tasks.cancel_scope.cancel()
    if ended:
        raise BenchError(f"a stream ended before the prompts were read: {ended[0].error}")
    yield TableRow(
        f"first token of a {bench.size(LONG_PROMPT):,}-token prompt beside {len(streams)} streams",
        f"{statistics.median(waits):.0f} ms",
        f"the longest: {max(waits):.0f} ms",
    )

"""What the host costs: 256 websocket streams on a device that only takes 10 ms a step."""

import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.suite.bench import Bench, TableRow, random_ids, ratio_row, run_exactly
from headrace.load_tests.suite.server import Server
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.trace_file import idle_share

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_MILLISECONDS = 256, 32, 400, 10


@dataclass(frozen=True, slots=True)
class _Sample:
    started: float
    ended: float
    steady: tuple[float, float]
    """From the last stream's first token to the first stream's last."""
    server_us: float
    client_us: float


async def host(bench: Bench) -> AsyncIterator[TableRow]:
    bench, repeats = replace(bench, device=f"fake:{STEP_MILLISECONDS}"), range(bench.repeats)
    async with bench.new_server(traced=True) as server:
        pairs = [
            (await _sample(bench, server), await _sample(bench, server, detokenize=False))
            for _ in repeats
        ]
    async with bench.new_server("--no-overlap", traced=True) as serial:
        without = [await _sample(bench, serial) for _ in repeats]
    with_text = [text for text, _ in pairs]

    yield TableRow(
        f"device idle, {bench.size(STREAMS)} websocket streams",
        f"{_idle(server, with_text):.1%}",
        f"--no-overlap: {_idle(serial, without):.1%}",
    )
    costs = [(text.server_us, ids.server_us) for text, ids in pairs]
    yield ratio_row("server CPU per token, with text", "µs", "ids only", costs)
    client_us = statistics.median(sample.client_us for sample in with_text)
    yield TableRow("load generator CPU per token", f"{client_us:.1f} µs")
    collections, samples = server.collections(), [sample for pair in pairs for sample in pair]
    for when, spans in (
        ("while all stream", [sample.steady for sample in samples]),
        ("as sockets open and close too", [(samples[0].started, samples[-1].ended)]),
    ):
        pauses = [b - a for a, b in collections if any(start < a < end for start, end in spans)]
        longest = [(1e3 * max(pauses, default=0.0), STEP_MILLISECONDS)]
        yield ratio_row(f"longest garbage collection, {when}", "ms", "a step", longest)


async def _sample(bench: Bench, server: Server, **fields: object) -> _Sample:
    streams, tokens = bench.size(STREAMS), bench.size(OUTPUT_TOKENS)
    async with remote(server.url, "websocket") as target:
        await run_exactly(target, random_ids(PROMPT_TOKENS, 4), streams, streams)  # Opens sockets.
        before = server.cpu_seconds()
        run = await run_exactly(
            target, random_ids(PROMPT_TOKENS, tokens, **fields), streams, streams
        )
        spent = server.cpu_seconds() - before
    start = max(each.frame_times[0] for each in run.exchanges)
    end = min(each.frame_times[-1] for each in run.exchanges)
    if start >= end:
        raise BenchError("the streams never all ran at once: is the machine busy?")
    to_us = 1e6 / (streams * tokens)
    ended = run.started + run.seconds
    return _Sample(run.started, ended, (start, end), spent * to_us, run.cpu_seconds * to_us)


def _idle(server: Server, samples: list[_Sample]) -> float:
    steps = server.device_steps()
    # A trace keeps only its latest steps, and those it has dropped would count as idle.
    kept = [sample for sample in samples if sample.steady[0] >= steps[0].started]
    return statistics.median(idle_share(steps, *sample.steady) for sample in kept)

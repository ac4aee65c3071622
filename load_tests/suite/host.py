"""Whether the host keeps up with a fake device whose steps take 2 ms, as a GPU's do."""

import signal
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import anyio
import numpy as np
import psutil

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.generator import Run
from headrace.load_tests.suite.bench import Bench, TableRow, random_ids, ratio_row, run_exactly
from headrace.load_tests.suite.server import Server
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.trace_file import idle_share

STREAMS, PROMPT_TOKENS, STEP_MILLISECONDS = 256, 64, 2
LONG_REPLY, SHORT_REPLY, SHORT_REPLIES_EACH = 1500, 256, 6


@dataclass(frozen=True, slots=True)
class _Sample:
    run: Run
    server_seconds: float
    """Of CPU time."""
    start: float
    end: float
    """The figures are taken between these two, so that they leave out the ramps."""

    @property
    def tokens(self) -> int:
        return sum(exchange.output_tokens for exchange in self.run.exchanges)

    @property
    def tokens_per_s(self) -> float:
        """As the clients got them."""
        frames = chain(
            *(zip(e.frame_times, e.frame_tokens, strict=True) for e in self.run.exchanges)
        )
        arrived = sum(tokens for at, tokens in frames if self.start < at <= self.end)
        return arrived / (self.end - self.start)

    @property
    def worst_gap_ms(self) -> float:
        pairs = chain(*(pairwise(exchange.frame_times) for exchange in self.run.exchanges))
        gaps = [b - a for a, b in pairs if self.start < b <= self.end]
        return 1e3 * float(np.percentile(gaps, 99))


async def host(bench: Bench) -> AsyncIterator[TableRow]:
    bench, repeats = replace(bench, device=f"fake:{STEP_MILLISECONDS}"), range(bench.repeats)
    streams, median = bench.size(STREAMS), statistics.median
    async with bench.new_server(traced=True) as server:
        psutil.cpu_times_percent()
        steady = [await _steady(bench, server, streams) for _ in repeats]
        stolen = getattr(psutil.cpu_times_percent(), "steal", 0.0)
        undisturbed_until = time.monotonic()
        async with anyio.create_task_group() as tasks:
            # A full collection is too rare to meet in a run this short.
            tasks.start_soon(_steady, bench, server, streams)
            await anyio.sleep(steady[-1].run.seconds / 2)
            server.process.send_signal(signal.SIGUSR1)
    async with bench.new_server("--no-overlap", traced=True) as serial:
        without = [await _steady(bench, serial, streams) for _ in repeats]
    churning = {}
    for count in (streams, streams // 2):
        async with bench.new_server(traced=True) as churned:
            churning[count] = churned, [await _churning(bench, churned, count) for _ in repeats]
    async with replace(bench, device="fake:0").new_server() as instant:
        alone = [await _steady(bench, instant, 1) for _ in repeats]

    yield TableRow(
        f"device idle, {streams} websocket streams",
        f"{_idle(server, steady):.1%}",
        f"--no-overlap: {_idle(serial, without):.1%}",
    )
    # A virtual machine that loses its core for a few steps leaves the device idle, whatever we do.
    yield TableRow("CPU time that other virtual machines took meanwhile", f"{stolen:.1f}%")
    most = 1e3 * streams / STEP_MILLISECONDS
    rates = [(sample.tokens_per_s, most) for sample in steady]
    yield ratio_row("tokens that reach the clients", "a second", "the device's most", rates)
    gap = median(sample.worst_gap_ms for sample in steady)
    yield TableRow("gap between a stream's frames, 99th percentile", f"{gap:.1f} ms")
    costs = [
        (1e6 * s.server_seconds / s.tokens, 1e6 * s.run.cpu_seconds / s.tokens) for s in steady
    ]
    yield ratio_row("server CPU per token", "µs", "the load generator", costs)
    for count, (churned, samples) in churning.items():
        rate = median(sample.tokens_per_s for sample in samples)
        gap = median(sample.worst_gap_ms for sample in samples)
        yield TableRow(
            f"device idle, {count} requests at a time that come and go",
            f"{_idle(churned, samples):.1%}",
            f"at {rate:,.0f} tokens a second, with gaps of {gap:.0f} ms",
        )
    step_us = median(1e6 / sample.tokens_per_s for sample in alone)
    yield TableRow("a step of one stream, on a device that takes no time", f"{step_us:.0f} µs")
    churned, samples = churning[streams]
    for when, where, spans in (
        ("while all stream", server, [(sample.start, sample.end) for sample in steady]),
        ("as sockets open and close too", server, [(steady[0].run.started, undisturbed_until)]),
        ("as requests come and go", churned, [(samples[0].run.started, np.inf)]),
        ("if a full one is forced while all stream", server, [(undisturbed_until, np.inf)]),
    ):
        pauses = [b - a for a, b in where.collections() if any(s < a < e for s, e in spans)]
        longest = [(1e3 * max(pauses, default=0.0), STEP_MILLISECONDS)]
        yield ratio_row(f"longest garbage collection, {when}", "ms", "a step", longest)


async def _steady(bench: Bench, server: Server, streams: int) -> _Sample:
    """From the last stream's first token to the first stream's last."""
    run, seconds = await _run(server, [bench.size(LONG_REPLY)] * streams, streams)
    start = max(each.frame_times[0] for each in run.exchanges)
    end = min(each.frame_times[-1] for each in run.exchanges)
    if start >= end:
        raise BenchError("the streams never all ran at once: is the machine busy?")
    return _Sample(run, seconds, start, end)


async def _churning(bench: Bench, server: Server, streams: int) -> _Sample:
    """Each reply's end starts a request. The first replies' lengths spread those ends evenly."""
    tokens = bench.size(SHORT_REPLY)
    first = [1 + stream * tokens // streams for stream in range(streams)]
    run, seconds = await _run(server, first + [tokens] * SHORT_REPLIES_EACH * streams, streams)
    return _Sample(run, seconds, run.exchanges[2 * streams].planned, run.exchanges[-1].planned)


async def _run(server: Server, replies: Sequence[int], streams: int) -> tuple[Run, float]:
    # The ids come beside the text, since a frame does not say otherwise how many tokens it holds.
    turns = [next(random_ids(PROMPT_TOKENS, tokens, return_token_ids=True)) for tokens in replies]
    async with remote(server.url, "websocket") as target:
        await run_exactly(target, random_ids(PROMPT_TOKENS, 4), streams, streams)  # Opens sockets.
        before = server.cpu_seconds()
        run = await run_exactly(target, iter(turns), len(turns), streams)
        return run, server.cpu_seconds() - before


def _idle(server: Server, samples: Sequence[_Sample]) -> float:
    steps = server.device_steps()
    # A trace keeps only its latest steps, and those it has dropped would count as idle.
    kept = [sample for sample in samples if sample.start >= steps[0].started]
    return statistics.median(idle_share(steps, sample.start, sample.end) for sample in kept)

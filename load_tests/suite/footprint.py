"""What a server costs to start and to keep, and what int8 costs in quality."""

import sys
import time
from collections.abc import AsyncIterator

import anyio

from headrace.load_tests.suite.bench import Bench, TableRow
from headrace.load_tests.suite.workloads import CROWD

IDLE_SECONDS = 5.0
# What any server built on torch and transformers must do. It exits without the seconds of teardown.
_FLOOR = """
import os, sys, torch
from transformers import AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True)
os._exit(0)
"""


async def footprint(bench: Bench) -> AsyncIterator[TableRow]:
    # The first start also brings the files into the page cache, so it is not timed.
    async with bench.new_server() as server:
        await CROWD.run(bench, server.url)
        resident = server.process.memory_info().rss
        idle_seconds = 0.5 if bench.quick else IDLE_SECONDS
        await anyio.sleep(idle_seconds / 10)  # The last replies are still being logged.
        before = server.cpu_seconds()
        await anyio.sleep(idle_seconds)
        idle = server.cpu_seconds() - before

    async def start() -> float:
        async with bench.new_server() as fresh:
            return fresh.start_seconds

    async def floor() -> float:
        started = time.monotonic()
        with anyio.fail_after(120):
            await anyio.run_process([sys.executable, "-c", _FLOOR, bench.model])
        return time.monotonic() - started

    yield await bench.compare("start to ready", "s", start, "torch and the tokenizer alone", floor)
    yield TableRow("resident memory after a crowd", f"{resident / 1e6:,.0f} MB")
    yield TableRow(f"CPU time in {idle_seconds:g} idle seconds", f"{1e3 * idle:.0f} ms")


async def perplexity(bench: Bench) -> AsyncIterator[TableRow]:
    from headrace.load_tests.perplexity import TEXT, compare  # It imports torch.

    text = TEXT.read_text(encoding="utf-8")
    exact, rounded = await compare(bench.model, text[: bench.size(len(text))])
    yield TableRow(
        "perplexity, int8", f"{rounded:.3f}", f"bf16: {exact:.3f}", f"{rounded / exact - 1:+.2%}"
    )

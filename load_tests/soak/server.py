"""A server in a process of its own, whose counts can be read while it runs."""

import signal
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import anyio
import psutil
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from prometheus_client.parser import text_string_to_metric_families

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.server_process import STOP_SECONDS, find_entry, read_log, server_process

LAUNCHER = ("-m", f"{__package__}.launcher")
SETTLE_SECONDS = 20


@dataclass(frozen=True, slots=True)
class Counts:
    tasks: int
    sequences: int
    steps: int
    preemptions: int
    total_blocks: int
    held_blocks: int
    cached_blocks: int
    free_blocks: int


class WatchedServer:
    def __init__(self, process: Process, url: str, log: Path) -> None:
        assert process.stdin
        assert process.stdout
        self.url = url
        self._process = process
        self._log = log
        self._stdin = process.stdin
        self._answers = BufferedByteReceiveStream(process.stdout)

    def resident_bytes(self) -> int:
        return int(psutil.Process(self._process.pid).memory_info().rss)

    async def counts(self) -> Counts:
        try:
            with anyio.fail_after(STOP_SECONDS):
                self._process.send_signal(signal.SIGUSR1)
                tasks = int(await self._answers.receive_until(b"\n", 2**16))
                async with aiohttp.request("GET", f"{self.url}/metrics") as scrape:
                    return _counts(tasks, await scrape.text())
        except (OSError, aiohttp.ClientError, anyio.IncompleteRead):
            raise BenchError(
                f"the server has died or hangs:\n{read_log(self._log)[-3000:]}"
            ) from None

    async def leaks(self, idle_tasks: int) -> list[str]:
        """What is still held some time after every client has left."""
        deadline = anyio.current_time() + SETTLE_SECONDS
        while (leaks := _held(await self.counts(), idle_tasks)) and anyio.current_time() < deadline:
            await anyio.sleep(0.05)
        return leaks

    async def stop(self) -> list[str]:
        """Returns what its exit and its log show to be wrong."""
        await self._stdin.aclose()
        with anyio.move_on_after(STOP_SECONDS):
            await self._process.wait()
        faults = []
        if (code := self._process.returncode) != 0:
            faults.append("the server did not stop" if code is None else f"it exited with {code}")
        log = read_log(self._log)
        if entry := find_entry(log, level="error"):
            faults.append(f"the server logged an error: {entry}")
        elif (found := log.find("Traceback (most recent call last)")) >= 0:
            start = log.rfind("\n", 0, found) + 1
            faults.append(f"the server logged an error:\n{log[start : start + 3000]}")
        return faults


@asynccontextmanager
async def watched_server(
    model: str, flags: Sequence[str], launcher: Sequence[str] = LAUNCHER
) -> AsyncIterator[WatchedServer]:
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        log = Path(output.name)
        async with server_process(launcher, model, flags, log) as (process, ready):
            yield WatchedServer(process, ready["url"], log)


def _counts(tasks: int, scrape: str) -> Counts:
    families = text_string_to_metric_families(scrape)
    samples = {(s.name, s.labels.get("state")): s for each in families for s in each.samples}

    def value(name: str, state: str | None = None) -> int:
        return int(samples[name, state].value)

    return Counts(
        tasks=tasks,
        sequences=value("vllm:num_requests_running") + value("vllm:num_requests_waiting"),
        steps=value("headrace:steps_total"),
        preemptions=value("vllm:num_preemptions_total"),
        total_blocks=int(samples["vllm:cache_config_info", None].labels["num_gpu_blocks"]),
        held_blocks=value("headrace:kv_cache_blocks", "held"),
        cached_blocks=value("headrace:kv_cache_blocks", "cached"),
        free_blocks=value("headrace:kv_cache_blocks", "free"),
    )


def _held(counts: Counts, idle_tasks: int) -> list[str]:
    unaccounted = counts.total_blocks - counts.free_blocks - counts.cached_blocks
    held = {
        "sequences": counts.sequences,
        "blocks": counts.held_blocks or unaccounted,
        "tasks": max(0, counts.tasks - idle_tasks),
    }
    return [f"{name} leaked: {count}" for name, count in held.items() if count]

"""`headrace serve` in a process of its own, on a free port of the loopback interface."""

import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import Process

from headrace.load_tests.exchange import BenchError

_START_SECONDS = 900  # The first start may download the model.
STOP_SECONDS = 30


@asynccontextmanager
async def server_process(
    launcher: Sequence[str], model: str, flags: Sequence[str], log: Path
) -> AsyncIterator[tuple[Process, dict[str, Any]]]:
    """The process and its log's `ready` entry. The launcher must stop it when its stdin closes."""
    command = [sys.executable, "-u", *launcher, "serve", model, "--host", "127.0.0.1"]
    with log.open("wb") as output:
        process = await anyio.open_process(
            [*command, "--port", "0", *flags], stderr=output, start_new_session=True
        )
    try:
        deadline = anyio.current_time() + _START_SECONDS
        while not (ready := find_entry(text := read_log(log), event="ready")):
            if process.returncode is not None or anyio.current_time() > deadline:
                raise BenchError(f"the server did not start:\n{text[-1000:]}")
            await anyio.sleep(0.02)
        yield process, ready
    finally:
        with anyio.move_on_after(STOP_SECONDS, shield=True):
            await process.aclose()  # Closes its stdin, and kills it if it outstays the time.


def read_log(log: Path) -> str:
    return log.read_text(errors="replace")


def find_entry(log: str, **wanted: str) -> dict[str, Any] | None:
    """The first entry with those fields."""
    for line in log.splitlines():
        # Libraries write lines of their own, and the last line may be half written.
        with suppress(ValueError):
            if line.startswith("{") and wanted.items() <= (entry := json.loads(line)).items():
                return dict(entry)
    return None

"""`headrace serve` in a process of its own, on a free port of the loopback interface."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.server_log import find_entry
from headrace.load_tests.trace_file import Slice, read_trace

_START_SECONDS = 900  # The first start may download the model.
_STOP_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    device: str
    start_seconds: float
    process: psutil.Process
    folder: Path

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def device_steps(self) -> list[Slice]:
        """Of a traced server. This and the next are there once it has stopped."""
        return read_trace(self.folder / "trace.json")["device"]

    def collections(self) -> list[tuple[float, float]]:
        """The start and the end of each garbage collection."""
        pauses = json.loads((self.folder / "collections.json").read_text())
        return [(start, end) for start, end in pauses]


@asynccontextmanager
async def running_server(
    model: str, flags: Sequence[str], scratch: Path, *, traced: bool = False
) -> AsyncIterator[Server]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", f"{__package__}.launcher", str(folder / "collections.json")]
    command += ["serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
    if traced:
        command += ["--trace", str(folder / "trace.json")]
    started, log = time.monotonic(), folder / "server.log"
    with log.open("wb") as output:
        process = await anyio.open_process(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while not (ready := find_entry(text := log.read_text(errors="replace"), event="ready")):
            if process.returncode is not None or time.monotonic() > started + _START_SECONDS:
                raise BenchError(f"the server did not start:\n{text[-1000:]}")
            await anyio.sleep(0.02)
        seconds = time.monotonic() - started
        yield Server(ready["url"], ready["device"], seconds, psutil.Process(process.pid), folder)
    finally:
        with anyio.move_on_after(_STOP_SECONDS, shield=True):
            await process.aclose()  # Closes its stdin, and kills it if it outstays the time.

"""A server for the suite, and what can be read of its process."""

import json
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace.load_tests.server_process import server_process
from headrace.load_tests.trace_file import Slice, read_trace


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
    launcher = "-m", f"{__package__}.launcher", str(folder / "collections.json")
    if traced:
        flags = [*flags, "--trace", str(folder / "trace.json")]
    started = time.monotonic()
    async with server_process(launcher, model, flags, folder / "server.log") as (process, ready):
        seconds = time.monotonic() - started
        yield Server(ready["url"], ready["device"], seconds, psutil.Process(process.pid), folder)

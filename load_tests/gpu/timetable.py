"""Runs rows one after another, each within its time limit and all within one deadline."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.load_tests.gpu import keeper
from headrace.load_tests.gpu.findings import NO_GPU, may_be_cut, read_findings
from headrace.load_tests.gpu.report import DONE, PARTIAL, GpuReport, RowRecord

NO_GPU_STATUS = "found no GPU"
# A process that is stuck in the driver cannot be killed at once, and the deadline outranks it.
_KILL_SECONDS = 5.0
# Kept back from the deadline, to end the last row and to write the report.
CLOSING_SECONDS = 2 * _KILL_SECONDS
# In less, a row would not get past its imports.
_FEWEST_SECONDS = 10.0
_POLL_SECONDS = 0.5

CommandOf = Callable[[str, Path, float], list[str]]
"""From a row's name, its folder and its time limit."""


class Timetable:
    def __init__(
        self,
        report: GpuReport,
        seconds: Mapping[str, float],
        command_of: CommandOf,
        deadline: float,
    ) -> None:
        """`deadline` is a reading of `time.monotonic`."""
        self._report, self._seconds, self._command_of = report, seconds, command_of
        self._end = deadline - CLOSING_SECONDS
        self._reason_to_stop: str | None = None

    def run(self, on_row_end: Callable[[RowRecord], None]) -> None:
        rows = self._report.rows
        with self._stopping_on_signals():
            for index, row in enumerate(rows):
                left = self._end - time.monotonic()
                if self._reason_to_stop or left < _FEWEST_SECONDS:
                    row.status = f"skipped: {self._reason_to_stop or 'no time was left'}"
                    continue
                wanted = [self._seconds[each.name] for each in rows[index:]]
                self._run_row(row, time_limit(wanted, left))
                self._report.save()
                on_row_end(row)
            self._report.save()

    def _run_row(self, row: RowRecord, limit: float) -> None:
        started = time.monotonic()
        row.folder.mkdir()
        row.status = "running"
        self._report.save()
        with _kept(self._command_of(row.name, row.folder, limit), row.log) as process:
            while not self._reason_to_stop and (left := started + limit - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _POLL_SECONDS))
                    break
                if (findings := read_findings(row.folder)) != row.findings:
                    row.findings, row.seconds = findings, time.monotonic() - started
                    self._report.save()
            exit_status = process.poll()
        row.findings, row.seconds = read_findings(row.folder), time.monotonic() - started
        if exit_status is None:
            row.status = self._reason_to_stop or (
                PARTIAL if may_be_cut(row.folder) else "timed out"
            )
        elif exit_status == NO_GPU:
            row.status, self._reason_to_stop = NO_GPU_STATUS, "there is no GPU"
        else:
            row.status = f"failed with status {exit_status}" if exit_status else DONE

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def stop(number: int, frame: object) -> None:
            self._reason_to_stop = f"stopped by {signal.Signals(number).name}"

        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        # Under nohup, a hang-up stays ignored.
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, stop) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def time_limit(wanted: list[float], left: float) -> float:
    """For the first of the rows that want those seconds. Time to spare is shared in proportion."""
    return min(left, wanted[0] * max(1.0, left / sum(wanted)))


@contextmanager
def _kept(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", keeper.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # Out of reach of a signal to our whole group, which would leave it no time to clean up.
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_KILL_SECONDS)  # Closes its stdin.

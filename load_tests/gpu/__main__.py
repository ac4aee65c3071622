"""`python -m headrace.load_tests.gpu` prints the table a row at a time, and may keep a report."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from headrace.load_tests.gpu.plan import SECONDS, TEST_ROWS, chosen_rows, command_of
from headrace.load_tests.gpu.report import ARCHIVE, SUMMARY, GpuReport, RowRecord
from headrace.load_tests.gpu.timetable import NO_GPU_STATUS, Timetable

_MOST_MINUTES = 24 * 60


def main() -> None:
    flags = _parse_flags()
    spent = max(0.0, time.time() - flags.since)
    deadline = time.monotonic() + 60 * flags.minutes - spent
    commands = partial(command_of, pytest_arguments=flags.pytest, rehearse=flags.rehearse)
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
        names = chosen_rows(flags.rows, bool(flags.pytest))
        rows = [RowRecord(name, Path(scratch, name)) for name in names]
        report = GpuReport(flags.report or Path(scratch), rows, flags.rehearse)
        try:
            report.folder.mkdir(parents=True, exist_ok=True)
            report.save()
        except OSError as error:
            sys.exit(f"cannot write the report to {report.folder}: {error.strerror}")
        show = partial(print, end="", flush=True)
        show(report.opening())
        Timetable(report, SECONDS, commands, deadline).run(lambda row: show(row.table_lines()))
        if rows[0].status == NO_GPU_STATUS:
            sys.exit(rows[0].last_lines()[-1])
        show(report.closing())
    if flags.report:
        print(f"\nThe report is in {flags.report / SUMMARY} and {flags.report / ARCHIVE}.")
    sys.exit(0 if all(row.went_well for row in rows) else 1)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m headrace.load_tests.gpu",
        description="Test and measure the CUDA back end, each row in a process of its own.",
    )
    flag = parser.add_argument
    flag(
        "--rows",
        nargs="*",
        default=[],
        choices=SECONDS,
        metavar="ROW",
        help=f"run only these, of {', '.join(SECONDS)} (default: all but tiles)",
    )
    flag("--report", type=Path, metavar="FOLDER", help=f"keep {SUMMARY} and {ARCHIVE} there")
    flag("--minutes", type=float, default=30, help="end within this time (default: 30)")
    flag(
        "--since",
        type=int,
        default=time.time(),
        metavar="UNIX_TIME",
        help="count the minutes from then (default: from now)",
    )
    flag(
        "--rehearse",
        action="store_true",
        help="in a checkout, run toy models in Triton's interpreter, with no GPU",
    )
    flag(
        "--pytest",
        nargs=argparse.REMAINDER,
        default=[],
        help="in a checkout, first run the tests that all further arguments select",
    )
    flags = parser.parse_args()
    if not 0 < flags.minutes <= _MOST_MINUTES:
        parser.error(f"--minutes is {flags.minutes:g}, but must be from 0 to {_MOST_MINUTES}")
    if not flags.pytest and (tests := TEST_ROWS.intersection(flags.rows)):
        parser.error(f"the row {min(tests)} needs --pytest, which `make gpu-report` gives")
    return flags


if __name__ == "__main__":
    main()

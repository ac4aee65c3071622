"""The summary and the archive, which are written anew whenever a row has news."""

import io
import tarfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.load_tests.gpu.findings import Finding, replace_file

SUMMARY, ARCHIVE = "summary.md", "gpu-report.tar.gz"
DONE, PARTIAL = "done", "partial: its time ran out, and nothing had failed"
_MOST_LOG_BYTES = 4 << 20
_TAIL_LINES, _TAIL_COLUMNS = 3, 200
_REHEARSAL = """\
# GPU report: a REHEARSAL

Toy models stood in for real ones, and Triton's interpreter for the GPU. No figure means anything.
"""


@dataclass(slots=True)
class RowRecord:
    name: str
    folder: Path
    status: str = "not started"
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def went_well(self) -> bool:
        return self.status in (DONE, PARTIAL)

    def last_lines(self) -> list[str]:
        text = _clipped(self.log).decode(errors="replace") if self.log.exists() else ""
        return [line[:_TAIL_COLUMNS] for line in text.splitlines() if line.strip()][-_TAIL_LINES:]

    def table_lines(self) -> str:
        return "".join(_table_line((self.name, *finding)) for finding in self.findings)


@dataclass(frozen=True, slots=True)
class GpuReport:
    folder: Path
    rows: Sequence[RowRecord]
    is_rehearsal: bool

    def opening(self) -> str:
        title = _REHEARSAL if self.is_rehearsal else "# GPU report\n"
        return f"{title}\n{_table_head('row', 'measure', 'result', 'target on an H100')}"

    def closing(self) -> str:
        text = f"\n{_table_head('row', 'status', 'seconds')}"
        text += "".join(_table_line((r.name, r.status, f"{r.seconds:.0f}")) for r in self.rows)
        unfinished = [row for row in self.rows if row.status != DONE]
        for row in unfinished:
            if not row.went_well and (lines := row.last_lines()):
                text += f"\nThe end of {row.name}/{row.log.name}:\n\n"
                text += "".join(f"    {line}\n" for line in lines)
        if unfinished:
            text += f"\nNot done: {' '.join(row.name for row in unfinished)}\n"
        return text

    def save(self) -> None:
        results = "".join(row.table_lines() for row in self.rows)
        summary = (self.opening() + results + self.closing()).encode()
        replace_file(self.folder / SUMMARY, summary)

        files = {SUMMARY: summary}
        for row in self.rows:
            for path in sorted(row.folder.glob("*.*")):
                # A running row may rename a file at any moment.
                with suppress(FileNotFoundError):
                    files[f"{row.name}/{path.name}"] = _clipped(path)
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(f"gpu-report/{name}")
                entry.size, entry.mtime = len(content), (self.folder / SUMMARY).stat().st_mtime
                archive.addfile(entry, io.BytesIO(content))
        replace_file(self.folder / ARCHIVE, packed.getvalue())


def _clipped(path: Path) -> bytes:
    """A log that has run away loses its middle, so that the archive stays small."""
    if path.suffix != ".log" or path.stat().st_size <= _MOST_LOG_BYTES:
        return path.read_bytes()
    with path.open("rb") as file:
        head = file.read(half := _MOST_LOG_BYTES // 2)
        file.seek(-half, io.SEEK_END)
        return head + b"\n[the middle is left out]\n" + file.read(half)


def _table_head(*headings: str) -> str:
    return _table_line(headings) + _table_line("---" for _ in headings)


def _table_line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |\n"

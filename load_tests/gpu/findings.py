"""What a row's process tells the report, through a file in the row's folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

NO_GPU = 77
"""The exit status of a row that finds no usable GPU. The last line of its log says why."""

_FILE = "findings.json"
_MAY_BE_CUT = "may-be-cut"


class Finding(NamedTuple):
    measure: str
    result: str
    target: str = ""
    """On an H100."""


def write_findings(folder: Path, findings: Iterable[Finding]) -> None:
    """All that the row has found so far."""
    replace_file(folder / _FILE, json.dumps([f._asdict() for f in findings], indent=1).encode())


def read_findings(folder: Path) -> list[Finding]:
    path = folder / _FILE
    return [Finding(**each) for each in json.loads(path.read_bytes())] if path.exists() else []


def allow_cut(folder: Path, allowed: bool) -> None:
    """Whether the row would be partial, and not a failure, if its time ran out now."""
    if allowed:
        (folder / _MAY_BE_CUT).touch()
    else:
        (folder / _MAY_BE_CUT).unlink(missing_ok=True)


def may_be_cut(folder: Path) -> bool:
    return (folder / _MAY_BE_CUT).exists()


def replace_file(path: Path, content: bytes) -> None:
    """Whenever the writer is killed, the file is whole."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_bytes(content)
    draft.replace(path)

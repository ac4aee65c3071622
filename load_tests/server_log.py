"""Reads what `headrace serve` has logged to a file."""

import json
from contextlib import suppress
from typing import Any


def find_entry(log: str, **wanted: str) -> dict[str, Any] | None:
    """The first entry with those fields."""
    for line in log.splitlines():
        # Libraries write lines of their own, and the last line may be half written.
        with suppress(ValueError):
            if line.startswith("{") and wanted.items() <= (entry := json.loads(line)).items():
                return dict(entry)
    return None

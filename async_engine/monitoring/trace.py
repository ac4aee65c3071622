"""A timeline of the stages and the device, in the format that Perfetto and Chrome open."""

import json
import os
from collections import deque
from pathlib import Path

from headrace.errors import LoadError

TRACKS = ("device", "schedule", "forward", "sample", "output")
# About 30 MB, and 30,000 steps of a few streams.
MOST_SLICES = 200_000


class Trace:
    """Keeps the latest slices in memory, since writing as they come would show in them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._slices: deque[tuple[str, int, float, float, int | None]] = deque(maxlen=MOST_SLICES)
        try:
            self._path.open("a").close()
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot write the trace to {path!r}: {error}") from error

    def add(
        self, track: str, step: int, started: float, finished: float, tokens: int | None = None
    ) -> None:
        self._slices.append((track, step, started, finished, tokens))

    def save(self) -> None:
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": track}}
            for number, track in enumerate(TRACKS, 1)
        ]
        events += (
            {
                "ph": "X",
                "pid": 1,
                "tid": TRACKS.index(track) + 1,
                "name": f"step {step}",
                "ts": started * 1e6,
                "dur": (finished - started) * 1e6,
                "args": {} if tokens is None else {"tokens": tokens},
            }
            for track, step, started, finished, tokens in self._slices
        )
        self._path.write_text(json.dumps({"traceEvents": events}))

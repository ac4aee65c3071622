"""Reads what `headrace serve --trace` wrote."""

import json
from dataclasses import dataclass
from pathlib import Path

from headrace.load_tests.exchange import BenchError


@dataclass(frozen=True, slots=True)
class Slice:
    """Times are seconds of `time.monotonic`, which all processes of a machine share."""

    step: int
    started: float
    finished: float


def read_trace(path: Path) -> dict[str, list[Slice]]:
    """The slices of each track, by its name."""
    try:
        events = json.loads(path.read_bytes())["traceEvents"]
        names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
        tracks: dict[str, list[Slice]] = {name: [] for name in names.values()}
        for event in events:
            if event["ph"] == "X":
                step, start = int(event["name"].removeprefix("step ")), event["ts"]
                piece = Slice(step, start / 1e6, (start + event["dur"]) / 1e6)
                tracks[names[event["tid"]]].append(piece)
        if not tracks["device"]:
            raise BenchError(f"{path} holds no step: send a request before stopping the server")
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{path} is not a trace: a server writes one as it exits") from None
    return tracks


def idle_share(device: list[Slice], start: float, end: float) -> float:
    busy = sum(max(0.0, min(s.finished, end) - max(s.started, start)) for s in device)
    return max(0.0, 1 - busy / (end - start))

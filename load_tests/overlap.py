"""Draws a few steps of a trace: `python -m headrace.load_tests.overlap TRACE PICTURE`."""

import argparse
from pathlib import Path

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.figure import new_figure
from headrace.load_tests.flags import count
from headrace.load_tests.trace_file import read_trace


def draw(trace: Path, picture: Path, steps: int = 5, first: int | None = None) -> None:
    """From step `first`, or else from the middle, where a run is steadiest."""
    figure, tracks = new_figure(picture, 9, 2.6), read_trace(trace)
    device = tracks["device"]
    if first is None:
        first = device[max(0, len(device) - steps) // 2].step
    shown = [piece for piece in device if first <= piece.step < first + steps]
    if not shown:
        raise BenchError(f"{trace} holds steps {device[0].step} to {device[-1].step}, not {first}")
    start, end = shown[0].started, shown[-1].finished
    axes = figure.subplots()
    for row, pieces in enumerate(tracks.values()):
        for piece in pieces:
            left, right = max(piece.started, start), min(piece.finished, end)
            if left >= right:
                continue
            x, width, colour = 1e3 * (left - start), 1e3 * (right - left), f"C{piece.step % 10}"
            # The edge keeps a slice of a few microseconds visible.
            axes.barh(row, width, 0.7, x, color=colour, edgecolor=colour, linewidth=0.8)
            if right - left > (end - start) / 12:
                label = f"step {piece.step}"
                axes.text(x + width / 2, row, label, ha="center", va="center", color="white")
    axes.set_yticks(range(len(tracks)), list(tracks))
    axes.set(xlim=(0, 1e3 * (end - start)), ylim=(len(tracks) - 0.5, -0.5))
    axes.set_xlabel("milliseconds; each step has one colour")
    axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(picture)
    except OSError as error:
        raise BenchError(f"cannot write {picture}: {error.strerror}") from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw a few steps of a trace.")
    parser.add_argument("trace", type=Path, help="from headrace serve --trace")
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf file to write")
    parser.add_argument("--steps", type=count, default=5, help="steps to draw (default: 5)")
    parser.add_argument(
        "--first",
        type=int,
        metavar="STEP",
        help="the first step to draw (default: the middle of the run)",
    )
    try:
        draw(**vars(parser.parse_args()))
    except BenchError as error:
        parser.exit(2, f"{error}\n")

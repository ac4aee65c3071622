"""Figures as pictures."""

from typing import TYPE_CHECKING

from headrace.load_tests.generator import Run
from headrace.load_tests.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIME_BINS = 40


def plot_run(figure: "Figure", run: Run) -> None:
    first, gaps, tokens = figure.subplots(1, 3)
    answered = [each for each in run.exchanges if each.frame_times]
    first.plot(
        [each.planned - run.started for each in answered],
        [1e3 * (each.frame_times[0] - each.planned) for each in answered],
        ".",
    )
    if lost := [each.planned - run.started for each in run.exchanges if not each.completed]:
        first.plot(lost, [0] * len(lost), "rx", clip_on=False, label="failed or unfinished")
        first.legend()
    first.set(title="Time to first token", xlabel="planned arrival (s)", ylabel="ms")
    first.set_ylim(bottom=0)

    gaps.hist([1e3 * gap for each in answered for gap in each.gaps] or [0], bins=50, log=True)
    gaps.set(title="Gaps between frames", xlabel="ms", ylabel="frames")

    width, rates = run.seconds / _TIME_BINS, [0.0] * _TIME_BINS
    for each in answered:
        share = each.output_tokens / len(each.frame_times) / width
        for moment in each.frame_times:
            rates[min(int((moment - run.started) / width), _TIME_BINS - 1)] += share
    tokens.stairs(rates, [edge * width for edge in range(_TIME_BINS + 1)], fill=True)
    tokens.set(title="Throughput", xlabel="time (s)", ylabel="output tokens/s")


def plot_sweep(figure: "Figure", sweep: Sweep) -> None:
    first, gaps, served = panels = figure.subplots(1, 3)
    probes = sorted(sweep.probes, key=lambda probe: probe.rate or 0.0)
    rates = [probe.rate for probe in probes]
    for axes, title, spreads in (
        (first, "Time to first token", [probe.first_token_ms for probe in probes]),
        (gaps, "Gaps between frames", [probe.gap_ms for probe in probes]),
    ):
        axes.plot(rates, [spread and spread.p50 for spread in spreads], "o-", label="p50")
        axes.plot(rates, [spread and spread.p99 for spread in spreads], "o-", label="p99")
        axes.set(title=title, ylabel="ms")
    served.plot(rates, [probe.requests_per_s for probe in probes], "o-", label="completed")
    served.plot(rates, [probe.good_requests_per_s for probe in probes], "o-", label="good")
    served.set(title="Throughput and goodput", ylabel="requests/s")
    for axes in panels:
        if sweep.highest_rate:
            axes.axvline(sweep.highest_rate, color="grey", linestyle=":", label="highest rate")
        axes.set_xlabel("arrivals/s")
        axes.set_ylim(bottom=0)
        axes.legend()

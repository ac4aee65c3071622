"""Figures as text for a terminal."""

from dataclasses import astuple

from headrace.load_tests.summary import Spread, Summary
from headrace.load_tests.sweep import Sweep

_MOST_ERRORS_SHOWN = 5
_BUSY_CLIENT = 0.9


def run_table(summary: Summary, *, is_remote: bool) -> str:
    s = summary
    lines = [
        f"requests    {s.completed} completed, {sum(s.errors.values())} failed, "
        f"{s.unfinished} unfinished, in {s.seconds:.2f} s{' (cut short)' * s.cut_short}",
        f"tokens      {s.prompt_tokens} prompt ({s.cached_tokens} cached), {s.output_tokens} output"
        + (f" ({s.tokens_per_frame:.2f} a frame)" if s.tokens_per_frame else ""),
        f"throughput  {s.requests_per_s:.2f} requests/s, {s.output_tokens_per_s:.1f} tokens/s",
        f"goodput     {s.good_requests_per_s:.2f} requests/s, {s.good_tokens_per_s:.1f} tokens/s "
        f"({s.good_share:.1%} of requests)",
        "",
        f"{'milliseconds':<20}" + _cells("mean", "p50", "p90", "p99", "max"),
    ]
    for name, spread in (
        ("time to first token", s.first_token_ms),
        ("gap between frames", s.gap_ms),
        ("time per token", s.per_token_ms),
        ("whole request", s.total_ms),
    ):
        lines.append(f"{name:<20}" + _cells(*(astuple(spread) if spread else "-----")))
    notes = _error_lines(s)
    if s.without_usage:
        notes.append(f"{s.without_usage} replies had no usage, so their frames count as tokens")
    if is_remote and s.client_cpu_share > _BUSY_CLIENT:
        notes.append(f"this client used {s.client_cpu_share:.0%} of a core, and may be the limit")
    return "\n".join([*lines, "", *notes]).rstrip()


def sweep_table(sweep: Sweep) -> str:
    lines = [_cells("rate", "requests", "good", "errors", "tokens/s", "first p99", "gap p99")]
    for s in sorted(sweep.probes, key=lambda probe: probe.rate or 0.0):
        counts = (f"{s.rate:,.2f}", s.requests, f"{s.good_share:.1%}", sum(s.errors.values()))
        figures = (s.output_tokens_per_s, _p99(s.first_token_ms), _p99(s.gap_ms))
        lines.append(_cells(*counts, *figures) + "  cut short" * s.cut_short)
    if sweep.highest_rate is None:
        verdict = "no rate that was tried met the limits"
    else:
        verdict = f"highest rate within the limits: {sweep.highest_rate:,.2f} conversations/s"
        if sweep.lowest_failed_rate is None:
            verdict += ", or more: no rate that was tried failed"
    worst = max(sweep.probes, key=lambda probe: sum(probe.errors.values()))
    return "\n".join([*lines, "", *_error_lines(worst), verdict])


def _cells(*values: object) -> str:
    return "".join(f"{v:>11.1f}" if isinstance(v, float) else f"{v!s:>11}" for v in values)


def _p99(spread: Spread | None) -> float | str:
    return spread.p99 if spread else "-"


def _error_lines(summary: Summary) -> list[str]:
    lines = [f"{count} failed: {message}" for message, count in summary.errors.items()]
    if (more := len(lines) - _MOST_ERRORS_SHOWN) > 0:
        lines[_MOST_ERRORS_SHOWN:] = [f"and {more} other messages, which --json lists"]
    return lines

from dataclasses import replace

import pytest

from headrace.load_tests.exchange import Exchange, UserTurn
from headrace.load_tests.generator import Load, Run
from headrace.load_tests.summary import LatencyLimits, percentile, summarize
from headrace.load_tests.sweep import MOST_PROBES, sweep
from headrace.load_tests.tables import run_table, sweep_table


def streamed(*frames, reported=None):
    exchange = Exchange(UserTurn("a", 1), 0.0, reported_tokens=reported, ended=frames[-1][0])
    for moment, tokens in frames:
        exchange.add_frame(moment, "", tokens)
    return exchange


def summary_of(*exchanges, **limits):
    run = Run(Load(conversations=1, concurrency=1), 0.0, list(exchanges), 10.0, cut_short=False)
    return summarize(run, LatencyLimits(**limits))


def test_a_frame_of_many_tokens_neither_hides_a_stall_nor_slows_the_time_per_token():
    summary = summary_of(streamed((1.0, 3), (2.0, 1), (6.0, 9)))
    assert (summary.gap_ms.p50, summary.gap_ms.max) == (1000, 4000)
    assert summary.per_token_ms.mean == 500
    assert (summary.output_tokens_per_s, summary.tokens_per_frame) == (1.3, 13 / 3)


def test_without_token_ids_the_usage_is_spread_over_the_frames():
    assert streamed((1.0, 0), (2.0, 0), (3.0, 0), reported=12).seconds_per_token == 0.25


def test_without_usage_frames_count_as_tokens_and_the_table_says_so():
    summary = summary_of(streamed((1.0, 0), (2.0, 0)))
    assert summary.output_tokens == 2
    assert "1 replies had no usage" in run_table(summary, is_remote=True)


@pytest.mark.parametrize(
    "limit", [{"first_token": 1000}, {"per_token": 1000}, {"gap": 1000}, {"total": 2000}]
)
def test_goodput_counts_only_requests_within_the_limits(limit):
    summary = summary_of(streamed((1.0, 1), (2.0, 1)), streamed((2.0, 1), (8.0, 3)), **limit)
    assert (summary.good, summary.good_tokens_per_s, summary.output_tokens_per_s) == (1, 0.2, 0.6)


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(1, 201), share) for share in (0.5, 0.99, 1)] == [100, 198, 200]
    assert percentile([1, 9], 0.99) == 9


def server_that_takes(capacity, **changes):
    async def probe(rate):
        summary = summary_of(streamed((1.0, 1)))
        return replace(summary, rate=rate, good=int(rate <= capacity), **changes)

    return probe


@pytest.mark.anyio
@pytest.mark.parametrize("start", [1.0, 500.0])
async def test_a_sweep_brackets_the_capacity_from_either_side(start):
    found = await sweep(server_that_takes(37), start, 0.95)
    assert 37 / 1.1 < found.highest_rate <= 37 < found.lowest_failed_rate


@pytest.mark.anyio
async def test_a_sweep_is_bounded_and_claims_only_what_it_saw():
    endless = await sweep(server_that_takes(1e9), 1.0, 0.95)
    assert len(endless.probes) == MOST_PROBES
    assert "or more" in sweep_table(endless)
    interrupted = await sweep(server_that_takes(37, cut_short=True), 1.0, 0.95)
    assert (len(interrupted.probes), interrupted.highest_rate) == (1, None)

"""Prefill chunks that follow measured time."""

import random
from collections import deque

import pytest

from headrace.scheduling.prefill_budget import PrefillBudget
from headrace.scheduling.step import Span, Step
from tests.support.scheduler_driver import Driver, prompt_of


def observe(budget, prefill, seconds, times=30):
    spans = [Span(0, 0, (1,), ())] * 8 + [Span(0, 0, (1,) * prefill, ())] * bool(prefill)
    for _ in range(times):
        budget.observe(Step.of(tuple(spans), (), ()), seconds)


def read_prompt(budget, length, seconds_of):
    """The time of each step. As in the pipeline, a chunk is planned before the last one lands."""
    position, in_flight, times = 0, deque(), []
    while position < length or in_flight:
        while position < length and len(in_flight) < 2:
            size = min(budget.tokens, length - position)
            in_flight.append((size, seconds_of(size, position)))
            position += size
        observe(budget, *in_flight[0], times=1)
        times.append(in_flight.popleft()[1])
    return times


def beside_streams(seconds_of, first_chunks):
    budget = PrefillBudget()
    for size in first_chunks:
        observe(budget, size, seconds_of(size, 0), times=1)
    observe(budget, 0, seconds_of(0, 0))
    return budget


def gpu(tokens, position):
    return 0.002 + (tokens > 1) * 0.008 + tokens * 2e-6


def cpu(tokens, position):
    return 0.018 + tokens * (0.0005 + position * 1e-7)


@pytest.mark.parametrize(
    "first_chunks", [(64,), (64, 64, 64), (24, 24), (35, 3), (64, 4000), (30, 300, 90)]
)
def test_a_large_fixed_cost_does_not_shrink_the_chunks(first_chunks):
    budget = beside_streams(gpu, first_chunks)

    assert sum(read_prompt(budget, 2000, gpu)) < 0.06
    assert len(read_prompt(budget, 2000, gpu)) == 1


def test_the_stretch_still_bounds_the_tokens_beside_a_large_fixed_cost():
    budget = beside_streams(gpu, (64, 64))

    assert max(read_prompt(budget, 50_000, gpu)) == pytest.approx(0.008 + 3.5 * 0.002, rel=0.01)


def test_tokens_that_get_dearer_along_a_prompt_are_not_taken_for_a_fixed_cost():
    budget, rng = beside_streams(cpu, (64, 256)), random.Random(0)
    times = [each for _ in range(30) for each in read_prompt(budget, rng.randrange(3000), cpu)]

    assert max(times) < 5 * cpu(0, 0)


def test_a_slow_first_step_is_not_taken_for_a_fixed_cost():
    budget = PrefillBudget()
    observe(budget, 60, cpu(256, 0), times=1)
    observe(budget, 256, cpu(256, 0), times=1)
    observe(budget, 0, cpu(0, 0))

    assert max(read_prompt(budget, 1000, cpu)) < 5 * cpu(0, 0)


@pytest.mark.parametrize("tokens", [2, 10, 60])
def test_one_slow_chunk_is_not_taken_for_a_fixed_cost(tokens):
    budget = beside_streams(cpu, (64, 256))
    observe(budget, tokens, cpu(256, 0), times=1)

    assert max(read_prompt(budget, 1000, cpu)) < 5 * cpu(0, 0)


@pytest.mark.parametrize(("tokens", "seconds"), [(2000, 0.08), (2, 0.08), (2, 0.002), (3, 0.002)])
def test_one_odd_step_does_not_lose_the_fixed_cost(tokens, seconds):
    budget = beside_streams(gpu, (64, 64))
    read_prompt(budget, 2000, gpu)
    observe(budget, tokens, seconds, times=1)

    assert max(len(read_prompt(budget, 2000, gpu)) for _ in range(20)) < 10


def test_a_fixed_cost_that_was_lost_is_found_again():
    budget = beside_streams(gpu, (64, 64))
    read_prompt(budget, 2000, gpu)
    observe(budget, 2, gpu(0, 0))
    read_prompt(budget, 20_000, gpu)

    assert len(read_prompt(budget, 2000, gpu)) == 1


def test_probes_end_though_drafts_spoil_them():
    budget = beside_streams(cpu, (256,))
    assert budget.tokens == 2
    observe(budget, 6, cpu(6, 0), times=2)

    assert budget.tokens > 24


def test_no_probe_is_sent_while_chunks_are_well_within_the_limit():
    assert beside_streams(cpu, (40,)).tokens > 24


def test_short_prompts_say_nothing_of_what_a_token_costs():
    budget = beside_streams(cpu, (40, 40))
    before = budget.tokens
    observe(budget, 10, cpu(40, 0))

    assert budget.tokens == before > 24


def test_a_cost_that_is_flat_only_for_small_chunks_does_not_lift_the_limit():
    def large_model(tokens, position):
        return 0.006 + (tokens > 1) * max(0.004, tokens * 3e-5)

    budget = beside_streams(large_model, (2, 2, 30, 130))

    assert max(read_prompt(budget, 4000, large_model)) < 4 * large_model(0, 0)


def test_streams_that_joined_in_a_burst_are_not_taken_for_a_fixed_cost():
    def crowded(tokens, position):
        return cpu(tokens, position) + 0.05

    budget = beside_streams(cpu, (64,))
    assert max(read_prompt(budget, 1000, crowded)) < 2 * crowded(0, 0)
    observe(budget, 0, crowded(0, 0))
    observe(budget, 0, cpu(0, 0))

    assert max(read_prompt(budget, 3000, cpu)) < 5 * cpu(0, 0)


def test_prompts_that_hide_in_the_fixed_cost_do_not_lift_the_limit():
    def large_model(tokens, position):
        return 0.006 + (tokens > 1) * max(0.010, tokens * 3e-5)

    budget = beside_streams(large_model, (60,))
    read_prompt(budget, 8000, large_model)
    observe(budget, 40, large_model(40, 0))

    assert max(read_prompt(budget, 8000, large_model)) < 1.25 * (0.010 + 3.5 * 0.006)


def test_a_short_prompt_that_takes_too_long_still_shrinks_the_chunks():
    budget = beside_streams(gpu, (64, 64))
    read_prompt(budget, 20_000, gpu)
    observe(budget, 101, 0.002 + 0.008 + 100 * 1e-4, times=30)
    observe(budget, 2, gpu(2, 0), times=2)

    assert budget.tokens == pytest.approx(50, abs=2)


def test_a_fixed_cost_is_forgotten_once_chunks_take_less():
    budget = beside_streams(gpu, (64, 64))
    read_prompt(budget, 2000, gpu)
    observe(budget, 151, 0.002 + 150 * 2e-5)

    assert budget.tokens == pytest.approx(250, abs=5)


def test_chunk_shrinks_as_prefill_gets_dearer_but_never_to_nothing():
    budget = PrefillBudget()
    observe(budget, 0, 0.010)
    assert budget.tokens > 10**6
    observe(budget, 101, 0.020)
    assert 245 <= budget.tokens <= 250
    observe(budget, 101, 0.060)
    assert budget.tokens == 2  # Twice, to see whether the cost is fixed.
    observe(budget, 2, 0.011, times=2)
    assert 49 <= budget.tokens <= 50
    observe(budget, 101, 60.0)
    observe(budget, 2, 0.011, times=2)
    assert budget.tokens == 24


def test_without_a_fixed_cost_a_short_prompt_shows_that_tokens_got_dearer():
    budget = beside_streams(lambda tokens, _: 0.02 + tokens * 1e-4, (400,))
    before = budget.tokens
    observe(budget, 50, 0.02 + 0.04, times=4)
    assert budget.tokens < before / 2


def test_limit_binds_only_beside_a_stream_and_leaves_no_stream_out():
    driver = Driver()
    driver.prefill_tokens = 10
    stream = driver.add(prompt_of(100), 5)
    driver.advance()
    sequences = [driver.add(prompt_of(50, family), 1, client=1) for family in (1, 2)]
    driver.finish()

    sizes = [[len(span.token_ids) for span in sorted(step.spans)] for step in driver.steps]
    assert sizes == [[100], [1], [1, 10], [1, 10], [1, 10], [20, 50]]
    driver.assert_as_if_alone(stream, *sequences)

"""Prefill chunks that follow measured time."""

from headrace.scheduling.prefill_budget import PrefillBudget
from headrace.scheduling.step import Span, Step
from tests.support.scheduler_driver import Driver, prompt_of


def observe(budget, prefill, seconds):
    spans = [Span(0, 0, (1,), ())] * 8 + [Span(0, 0, (1,) * prefill, ())] * bool(prefill)
    for _ in range(30):
        budget.observe(Step(tuple(spans), (), ()), seconds)


def test_chunk_shrinks_as_prefill_gets_dearer_but_never_to_nothing():
    budget = PrefillBudget()
    observe(budget, 0, 0.010)
    assert budget.tokens > 10**6
    observe(budget, 101, 0.020)
    assert 245 <= budget.tokens <= 250
    observe(budget, 101, 0.060)
    assert 49 <= budget.tokens <= 50
    observe(budget, 101, 60.0)
    assert budget.tokens == 24


def test_limit_binds_only_beside_a_stream_and_leaves_no_stream_out():
    driver = Driver()
    driver.prefill_tokens = 10
    stream = driver.add(prompt_of(100), 5)
    driver.advance()
    sequences = [driver.add(prompt_of(50, family), 1) for family in (1, 2)]
    driver.finish()

    sizes = [[len(span.token_ids) for span in step.spans] for step in driver.steps]
    assert sizes == [[100], [1], [1, 10], [1, 10], [1, 10], [20, 50]]
    driver.assert_as_if_alone(stream, *sequences)

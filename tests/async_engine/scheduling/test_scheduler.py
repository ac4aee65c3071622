"""Batching, lengths, aborts and pauses."""

import pytest

from headrace.sampler.settings import Settings
from headrace.scheduling.step import FED_BACK
from tests.support.fake_device import FAIL, TOKENS
from tests.support.scheduler_driver import Driver, prompt_of


def shape(step):
    return [(span.start, len(span.token_ids)) for span in sorted(step.spans)]


def test_the_next_step_is_planned_before_its_token_is_known():
    driver = Driver()
    sequence = driver.add(prompt_of(5), 4)
    driver.plan()
    [span] = driver.plan().spans
    assert (span.start, span.token_ids) == (5, (FED_BACK,))
    driver.finish()
    driver.assert_as_if_alone(sequence)


def test_a_newcomer_joins_the_running_batch():
    driver = Driver()
    early = driver.add(prompt_of(5), 10)
    driver.advance(2)
    late = driver.add(prompt_of(7, family=1), 2, Settings(repetition_penalty=1.3))
    assert shape(driver.plan()) == [(7, 1), (0, 7)]
    driver.finish()
    assert list(driver.ends) == [late.key, early.key]
    driver.assert_as_if_alone(early, late)


def test_a_long_prompt_is_read_in_chunks_between_the_others_tokens():
    driver = Driver(step_tokens=16)
    talker = driver.add(prompt_of(3), 10)
    driver.advance()
    reader = driver.add(prompt_of(40, family=1), 2)
    driver.finish()
    assert [shape(step) for step in driver.steps[2:5]] == [
        [(4, 1), (0, 15)],
        [(5, 1), (15, 15)],
        [(6, 1), (30, 10)],
    ]
    driver.assert_as_if_alone(talker, reader)


def test_sequences_wait_for_a_slot_in_the_order_they_came():
    driver = Driver(slots=1)
    sequences = [
        driver.add(prompt_of(4, family), 3, Settings(noise_key=family)) for family in (0, 1, 2)
    ]
    driver.finish()
    assert list(driver.ends) == [sequence.key for sequence in sequences]
    driver.assert_as_if_alone(*sequences)


def test_a_short_prompt_does_not_overtake_its_clients_long_one_that_waits_for_room():
    driver = Driver(blocks=4)
    driver.add(prompt_of(20), 8)
    long, short = (driver.add(prompt_of(size, size), 1, client=1) for size in (60, 2))
    driver.finish()
    assert list(driver.ends)[1:] == [long.key, short.key]


@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3])
def test_nothing_is_planned_past_max_tokens(max_tokens):
    driver = Driver()
    sequence = driver.add(prompt_of(5), max_tokens)
    driver.finish()
    assert sum(len(step.rows) for step in driver.steps) == max_tokens
    assert driver.computed_tokens == 5 + max(0, max_tokens - 1)
    driver.assert_as_if_alone(sequence)


@pytest.mark.parametrize("prompt_length", [1, 31, 32])
def test_a_sequence_may_fill_the_pool_to_its_last_token(prompt_length):
    driver = Driver(blocks=2)
    sequence = driver.add(prompt_of(prompt_length), 32 - prompt_length)
    driver.finish()
    driver.assert_as_if_alone(sequence)


def test_the_step_launched_behind_a_stop_token_adds_nothing():
    driver = Driver({prompt_of(5): [10, 2, 11]})
    sequence = driver.add(prompt_of(5), 10, Settings(stop_token_ids=frozenset([2])))
    driver.finish()
    assert len(driver.steps) == 3
    assert (driver.output(sequence), driver.ends[sequence.key]) == ([10, 2], "stop")
    driver.assert_all_given_back()


def test_min_tokens_counts_the_tokens_in_flight():
    driver = Driver()
    nearly_all = Settings(stop_token_ids=frozenset(TOKENS[1:]))
    sequence = driver.add(prompt_of(5), 10, nearly_all, min_tokens=3)
    driver.finish()
    bans = [row.ban_stop_tokens for step in driver.steps for row in step.rows]
    assert bans[:4] == [True, True, True, False]
    assert driver.output(sequence)[:3] == [TOKENS[0]] * 3


def test_a_failed_row_ends_its_own_sequence_alone():
    driver = Driver({prompt_of(5): [10, FAIL]})
    failing, neighbour = driver.add(prompt_of(5), 9), driver.add(prompt_of(5, family=1), 9)
    driver.finish()
    assert (driver.output(failing), driver.ends[failing.key]) == ([10], "error")
    driver.assert_as_if_alone(neighbour)
    driver.assert_all_given_back()


def test_an_aborted_sequence_holds_its_blocks_until_its_step_lands():
    driver = Driver(blocks=2)
    leaver = driver.add(prompt_of(20), 3)
    driver.plan()
    driver.abort(leaver)
    waiter = driver.add(prompt_of(2, family=1), 3)
    assert driver.plan() is None
    assert driver.land() == []
    driver.finish()
    driver.assert_as_if_alone(waiter)


def test_an_abort_at_any_moment_harms_nobody():
    """The leaver waits, reads its prompt in chunks, decodes, is preempted, resumes and ends."""
    states = set()
    for moment in range(90):
        driver = Driver(blocks=5, step_tokens=8)
        neighbour, leaver = driver.add(prompt_of(20), 40), driver.add(prompt_of(20, family=1), 28)
        driver.advance(moment)
        if len(driver.in_flight) < 2:
            driver.plan()
        heard = driver.output(leaver)
        waits = leaver.key in driver.scheduler.waiting
        states.add(driver.ends.get(leaver.key) or (waits, bool(heard)))
        driver.abort(leaver)
        driver.abort(leaver)
        successor = driver.add(prompt_of(20, family=1), 3)
        driver.finish()
        assert driver.output(leaver) == heard
        driver.assert_as_if_alone(neighbour, leaver, successor)
        driver.assert_all_given_back()
    assert states == {(True, False), (False, False), (False, True), (True, True), "length"}


def test_a_paused_sequence_stands_still_while_others_go_on():
    driver = Driver()
    slow, fast = driver.add(prompt_of(5), 20), driver.add(prompt_of(5, family=1), 20)
    driver.advance(3)
    driver.scheduler.set_paused(slow, True)
    driver.finish()
    assert len(driver.output(slow)) == 4
    driver.assert_as_if_alone(fast)
    driver.scheduler.set_paused(slow, False)
    driver.finish()
    driver.assert_as_if_alone(slow)
    assert driver.scheduler.preemptions == 0

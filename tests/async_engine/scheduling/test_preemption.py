import pytest

from headrace.sampler.settings import Settings
from tests.support.scheduler_driver import Driver, prompt_of

PENALISED = Settings(repetition_penalty=1.3, frequency_penalty=1.0)


@pytest.mark.parametrize("settings", [Settings(), PENALISED], ids=["plain", "penalised"])
def test_four_sequences_that_each_need_most_of_the_pool_all_finish(settings):
    driver = Driver(blocks=8)
    sequences = [driver.add(prompt_of(10, family), 86, settings) for family in range(4)]
    driver.finish()
    assert driver.scheduler.preemptions > 0
    assert len(driver.steps) < 4 * 86
    driver.assert_as_if_alone(*sequences)
    driver.assert_all_given_back()


def test_the_youngest_gives_way_and_resumes_before_newcomers():
    driver = Driver(blocks=3)
    oldest, middle, youngest, newcomer = (
        driver.add(prompt_of(length, family), 8) for family, length in enumerate([14, 2, 2, 2])
    )
    driver.advance(4)
    assert list(driver.scheduler.running) == [oldest.key, middle.key]
    assert list(driver.scheduler.waiting) == [youngest, newcomer]
    driver.finish()
    assert driver.scheduler.preemptions == 1
    driver.assert_as_if_alone(oldest, middle, youngest, newcomer)


def test_a_paused_sequence_gives_way_before_a_younger_one():
    driver = Driver(blocks=3)
    paused, growing, youngest = (
        driver.add(prompt_of(length, family), 10) for family, length in enumerate([2, 12, 2])
    )
    driver.advance()
    driver.scheduler.set_paused(paused, True)
    driver.finish()
    assert len(driver.scheduler.waiting) == 1
    assert paused.key in driver.scheduler.waiting
    assert driver.scheduler.preemptions == 1
    driver.scheduler.set_paused(paused, False)
    driver.finish()
    driver.assert_as_if_alone(paused, growing, youngest)


@pytest.mark.parametrize("limit", [{"slots": 1}, {"blocks": 1}], ids=str)
def test_a_paused_sequence_gives_way_to_a_newcomer(limit):
    driver = Driver(**limit)
    paused = driver.add(prompt_of(2), 10)
    driver.advance()
    driver.scheduler.set_paused(paused, True)
    newcomer = driver.add(prompt_of(2, family=1), 10)
    driver.finish()
    driver.assert_as_if_alone(newcomer)


@pytest.mark.parametrize("moment", range(1, 14))
def test_preemption_with_a_step_in_flight_loses_and_doubles_nothing(moment):
    driver = Driver(blocks=4, step_tokens=6)
    victim = driver.add(prompt_of(35), 12, PENALISED, logprobs=1, prompt_logprobs=2)
    driver.advance(moment)
    assert driver.in_flight
    driver.scheduler.set_paused(victim, True)
    intruder = driver.add(prompt_of(20, family=1), 2)
    driver.finish()
    assert driver.scheduler.preemptions == 1
    driver.scheduler.set_paused(victim, False)
    driver.finish()
    driver.assert_as_if_alone(victim, intruder)
    assert victim.cached_tokens == 0  # Finding its own blocks again saved the caller nothing.
    driver.assert_all_given_back()

"""Turns and priorities waste no work: no prompt is read twice, and nobody gives way in vain."""

import pytest

from headrace.scheduling.line import MOST_IN_A_TURN
from tests.support.scheduler_driver import Driver, prompt_of
from tests.support.work import work_of


def add_choices(driver, choices, prompt_tokens, max_tokens, client, **fields):
    prompt = prompt_of(prompt_tokens, client)
    return [
        driver.add(prompt, max_tokens, client=client, shares_prompt=True, **fields)
        for _ in range(choices)
    ]


@pytest.mark.parametrize("snapshots", [None, 4], ids=["attention", "recurrent"])
def test_the_choices_of_many_clients_each_read_their_prompt_once(snapshots):
    driver = Driver(blocks=30, slots=2, snapshots=snapshots)
    choices = [each for client in range(10) for each in add_choices(driver, 4, 130, 2, client)]
    driver.finish()
    assert driver.computed_tokens == 10 * (131 + 3 * 3)
    driver.assert_as_if_alone(*choices)
    driver.assert_all_given_back()


def test_a_turn_of_many_choices_comes_to_an_end():
    driver = Driver(slots=1)
    add_choices(driver, 3 * MOST_IN_A_TURN, 20, 1, client=0)
    others = [driver.add(prompt_of(2, family), 1) for family in (1, 2, 3)]
    driver.finish()
    assert others[0].seniority == MOST_IN_A_TURN


def test_a_newcomer_does_not_wait_for_the_choices_of_one_client():
    driver = Driver(slots=1)
    add_choices(driver, 8, 20, 1, client=0)
    newcomer = driver.add(prompt_of(2, family=1), 1)
    driver.finish()
    assert newcomer.seniority == 1


def test_choices_that_outgrow_the_pool_are_not_parted():
    driver = Driver(blocks=32, slots=32)
    sizes = [(100 + 37 * client % 90, 20 + 13 * client % 40) for client in range(12)]
    for client, (prompt_tokens, max_tokens) in enumerate(sizes):
        add_choices(driver, 4, prompt_tokens, max_tokens, client)
    driver.finish()
    needed = sum(prompt + 3 * (prompt % 16) + 4 * output for prompt, output in sizes)
    assert driver.scheduler.preemptions
    assert driver.computed_tokens < 1.3 * needed


def test_clients_that_wait_for_room_in_the_pool_cost_a_step_no_more_when_they_are_many():
    def work_beside(clients):
        driver = Driver(blocks=4)
        driver.add(prompt_of(34), 12)
        driver.advance(2)
        for family in range(clients):
            driver.add(prompt_of(20, 1 + family), 1)
        driver.advance(2)
        return work_of(driver.scheduler.plan)

    assert work_beside(600) == work_beside(300)


def test_choices_of_a_better_priority_preempt_nobody_for_a_prompt_that_they_share():
    driver = Driver(blocks=60, slots=16, step_tokens=64)
    for family in range(4):
        driver.add(prompt_of(34, family), 12)
    driver.advance(4)
    urgent = add_choices(driver, 8, 200, 2, client=9, priority=-1)
    driver.finish()
    assert driver.scheduler.preemptions == 0
    driver.assert_as_if_alone(*urgent)


def test_a_better_batch_takes_seats_only_as_fast_as_it_can_use_them():
    driver = Driver(blocks=200, step_tokens=32)
    for family in range(8):
        driver.add(prompt_of(2, family), 50)
    driver.advance(3)
    for family in range(8):
        driver.add(prompt_of(200, 10 + family), 1, priority=-1, client=0)
    driver.advance(4)
    assert driver.scheduler.preemptions == 2

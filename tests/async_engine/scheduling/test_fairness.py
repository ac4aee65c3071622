"""Clients take turns, and a better priority goes first. Every wait is counted in steps."""

from collections import Counter

import pytest

from headrace.scheduling.prompts import MOST_OVERTAKES, STRICT_TURN_EVERY
from tests.support.scheduler_driver import Driver, prompt_of
from tests.support.work import work_of

BATCH, OTHER = 1, 2
RECURRENT = pytest.mark.parametrize("snapshots", [None, 16], ids=["attention", "recurrent"])


def add_batch(driver, count, prompt_tokens, max_tokens, first_family=0, **fields):
    fields.setdefault("client", BATCH)
    families = range(first_family, first_family + count)
    return [driver.add(prompt_of(prompt_tokens, each), max_tokens, **fields) for each in families]


def steps_to_next_token(driver, *sequences, limit=200):
    """Those in flight count too."""
    lengths = [len(sequence.tokens) for sequence in sequences]
    driver.plan()
    for steps in range(1, limit):
        assert driver.advance()
        if all(len(s.tokens) > length for s, length in zip(sequences, lengths, strict=True)):
            return steps
    pytest.fail(f"no token within {limit} steps")


def seats(driver):
    return Counter(seat.sequence.client for seat in driver.scheduler.running.values())


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize("prompt_tokens", [1, 200])
def test_a_newcomer_gets_the_next_free_seat_and_takes_none(slots, prompt_tokens):
    driver = Driver(slots=slots)
    batch = add_batch(driver, 160, 4, 12)
    driver.advance(3)
    newcomer = driver.add(prompt_of(prompt_tokens, family=999), 1)
    while not newcomer.was_seated:
        driver.advance()
    assert min(each.seniority for each in batch[slots:]) + slots // 8 >= newcomer.seniority
    assert sum(each.end is not None for each in batch) == slots
    assert driver.scheduler.preemptions == 0


def test_clients_with_no_seat_get_one_in_the_order_they_came():
    driver = Driver(slots=1)
    sequences = [driver.add(prompt_of(size, size), 2) for size in (9, 600, 3, 300, 2)]
    driver.finish()
    assert list(driver.ends) == [each.key for each in sequences]


def test_two_batches_come_to_hold_equal_seats():
    driver = Driver()
    add_batch(driver, 100, 4, 10)
    driver.advance(2)
    add_batch(driver, 20, 30, 10, 100, client=OTHER)
    driver.advance(13)
    assert seats(driver) == {BATCH: 4, OTHER: 4}


def test_a_batch_is_not_starved_by_newcomers():
    driver = Driver(slots=1)
    batch = add_batch(driver, 3, 2, 1)
    for family in range(30):
        driver.add(prompt_of(2, family), 1)
        driver.advance()
    assert all(each.end for each in batch)


@RECURRENT
@pytest.mark.parametrize("is_one_client", [False, True])
@pytest.mark.parametrize("budget", [24, 256])
@pytest.mark.parametrize("blocks", [2100, 600], ids=["all fit", "one fits"])
def test_a_short_prompt_passes_four_long_ones(blocks, budget, is_one_client, snapshots):
    driver = Driver(blocks=blocks, snapshots=snapshots)
    driver.prefill_tokens = budget
    driver.add(prompt_of(2, family=50), 500)
    for client in range(4):
        driver.add(prompt_of(8000, 10 * client), 1, client=0 if is_one_client else client)
    driver.advance(5)
    assert steps_to_next_token(driver, driver.add(prompt_of(40, family=60), 1)) <= 5


def test_a_short_prompt_with_choices_passes_long_ones_too():
    driver = Driver(blocks=2100, slots=16, step_tokens=32)
    for family in range(7):
        driver.add(prompt_of(4400, 5 * family), 1)
    driver.advance()
    choices = [driver.add(prompt_of(8, family=60), 1, client=OTHER) for _ in range(2)]
    assert steps_to_next_token(driver, *choices) <= 4


def test_a_long_conversation_that_is_cached_counts_as_short():
    driver = Driver(blocks=2100, slots=16)
    driver.add(prompt_of(4800, 50), 1)
    driver.finish()
    for family in range(8):
        driver.add(prompt_of(3000, 4 * family), 1)
    driver.advance(4)
    assert steps_to_next_token(driver, driver.add(prompt_of(4820, 50), 1)) <= 3


def test_prompts_of_one_length_are_not_all_left_half_read():
    driver = Driver(blocks=600)
    first, *_ = (driver.add(prompt_of(1024, 2 * family), 1) for family in range(8))
    assert steps_to_next_token(driver, first) == 5


def test_long_prompts_and_batches_take_equal_turns():
    driver = Driver(blocks=2100, step_tokens=64)
    long = driver.add(prompt_of(8000, 500), 1)
    batch = add_batch(driver, 100, 32, 1)
    driver.advance(21)
    assert driver.scheduler.running[long.key].planned == 11 * 64
    assert sum(each.was_seated for each in batch) == 11 * 2


def test_short_prompts_cannot_starve_a_long_one():
    driver = Driver(blocks=200, slots=64, step_tokens=32)
    long = driver.add(prompt_of(320, 999), 1)
    for family in range(10 * STRICT_TURN_EVERY * 8):
        driver.add(prompt_of(32, family), 1)
        driver.advance()
        if long.end:
            return
    pytest.fail("the long prompt was never read")


def test_only_so_many_pass_a_prompt_that_waits_for_room():
    driver = Driver(blocks=8)
    driver.add(prompt_of(2), 6)
    driver.advance()
    long = driver.add(prompt_of(120, family=999), 1)
    for family in range(3 * MOST_OVERTAKES):
        driver.add(prompt_of(2, family), 3)
        driver.advance()
    assert long.seniority == 1 + MOST_OVERTAKES


@RECURRENT
@pytest.mark.parametrize("replies", [1, 3])
@pytest.mark.parametrize("rivals", ["a batch", "many clients", "its own client"])
@pytest.mark.parametrize("scarce", [{"blocks": 400}, {"blocks": 60, "slots": 32}], ids=str)
def test_paced_replies_take_their_seats_back(scarce, rivals, replies, snapshots):
    driver = Driver(**scarce, snapshots=snapshots)
    paced = add_batch(driver, replies, 100, 20, 500, client=OTHER, allowance=2)
    driver.finish()
    for family in range(40):
        client = {"a batch": BATCH, "its own client": OTHER}.get(rivals, 100 + family)
        driver.add(prompt_of(34, family), 300, client=client)
    driver.advance(10)
    assert all(each.key in driver.scheduler.waiting for each in paced)
    if rivals == "many clients":
        paced = paced[:1]  # More would be more than its client's share.
    for each in paced:
        driver.scheduler.credit(each, 100)
    assert steps_to_next_token(driver, *paced) <= 8
    driver.advance(30)
    driver.assert_as_if_alone(*paced)


def test_a_paced_reply_is_not_hidden_by_the_many_that_a_better_priority_preempted():
    driver = Driver(blocks=400, slots=70)
    paced = driver.add(prompt_of(2, family=500), 9, allowance=1)
    driver.finish()
    for family in range(69):
        driver.add(prompt_of(1, family), 40, priority=1)
    driver.advance(2)
    add_batch(driver, 70, 1, 40, 100)
    driver.advance(4)
    assert paced.key in driver.scheduler.waiting
    driver.scheduler.credit(paced, 9)
    assert steps_to_next_token(driver, paced) <= 4


def test_a_paced_reply_does_not_wait_for_a_later_prompt_of_its_own_client():
    driver = Driver(blocks=200, slots=3)
    driver.prefill_tokens = 24
    paced = driver.add(prompt_of(60, family=500), 9, allowance=1, client=OTHER)
    driver.finish()
    add_batch(driver, 2, 2, 80)
    driver.add(prompt_of(1200, family=9), 1, client=OTHER)
    driver.advance(4)
    assert paced.key in driver.scheduler.waiting
    driver.scheduler.credit(paced, 9)
    assert steps_to_next_token(driver, paced) <= 4


def test_a_paced_reply_that_fits_passes_one_that_waits_for_room():
    driver = Driver(blocks=14)
    paced = driver.add(prompt_of(2, family=500), 9, allowance=1)
    driver.finish()
    for client, size in enumerate([66, 78, 60]):
        driver.add(prompt_of(size, client), 40, client=client, shares_prompt=True)
    for family in range(3):
        driver.add(prompt_of(200, 10 + family), 1)
    driver.advance(12)
    assert paced.key in driver.scheduler.waiting
    assert driver.scheduler.preemptions == 2
    driver.scheduler.credit(paced, 9)
    assert steps_to_next_token(driver, paced) <= 4


def test_a_client_cannot_take_back_more_than_its_share():
    driver = Driver(blocks=200)
    paced = add_batch(driver, 30, 2, 200, allowance=1)
    driver.finish()
    add_batch(driver, 30, 2, 200, 100, client=OTHER)
    driver.advance(4)
    for each in paced:
        driver.scheduler.credit(each, 200)
    driver.advance(8)
    assert seats(driver) == {BATCH: 4, OTHER: 4}


def test_replies_that_get_a_token_of_credit_at_a_time_shut_nobody_out():
    driver = Driver(blocks=200, slots=4)
    paced = add_batch(driver, 60, 2, 200, allowance=1)
    driver.finish()
    newcomer = None
    for step in range(12):
        for each in paced:
            driver.scheduler.credit(each, each.is_held and each.key in driver.scheduler.waiting)
        if step == 4:
            newcomer = driver.add(prompt_of(2, family=999), 1)
        driver.advance()
    assert newcomer.end


@pytest.mark.parametrize("has_queue", [False, True])
def test_sequences_that_wait_for_credit_cost_a_step_nothing(has_queue):
    def work_beside(parked):
        driver = Driver(slots=2)
        driver._check_accounts = lambda: None
        for client in range(parked):
            driver.add([1], 9, allowance=1, client=client // 8)
        driver.finish()
        for _ in range(2 + has_queue):
            driver.add([2], 40, client=-1)
        driver.advance(3)
        return work_of(driver.scheduler.plan)

    assert work_beside(160) == work_beside(4)


FULL_SERVERS = {
    "seats": ({"blocks": 400}, 8),
    "blocks": ({"blocks": 64, "slots": 32}, 40),
    "room in a step": ({"blocks": 400, "slots": 60, "step_tokens": 64}, 8),
    "prefill": ({"blocks": 2000, "slots": 32}, 2000),
}


@RECURRENT
@pytest.mark.parametrize(("turns", "tokens"), [(1, 10), (1, 600), (5, 40)])
@pytest.mark.parametrize("scarce", FULL_SERVERS)
def test_a_better_priority_waits_at_most_three_steps_longer_than_alone(
    scarce, turns, tokens, snapshots
):
    def wait(batch_size):
        limits, prompt_tokens = FULL_SERVERS[scarce]
        driver = Driver(**limits, snapshots=snapshots)
        driver.prefill_tokens = 24
        add_batch(driver, min(1, batch_size), 2, 200, 300)
        for family in range(batch_size):
            driver.add(prompt_of(prompt_tokens, 3 * family), 200, client=BATCH)
        driver.advance(20)
        driver.plan()
        urgent = [driver.add(prompt_of(tokens, 900 + n), 1, priority=-1) for n in range(turns)]
        steps = 0
        while not all(each.end for each in urgent):
            steps += driver.advance()
        driver.assert_as_if_alone(*urgent)
        return steps

    assert wait(80) <= wait(0) + 3


def test_a_better_priority_gets_the_rows_for_the_logprobs_of_its_prompt():
    driver = Driver()
    add_batch(driver, 8, 2, 80)
    driver.advance(3)
    urgent = driver.add(prompt_of(40, family=99), 1, priority=-1, prompt_logprobs=1)
    assert steps_to_next_token(driver, urgent) <= 40 // 8 + 3
    driver.assert_as_if_alone(urgent)


def test_streams_that_grow_do_not_use_up_the_room_that_is_made_for_a_better_priority():
    driver = Driver(blocks=48, slots=49, step_tokens=512)
    for family in range(48):
        driver.add(prompt_of(1 + family % 16, family), 40, client=BATCH)
    driver.advance(2)
    assert steps_to_next_token(driver, driver.add(prompt_of(120, 99), 1, priority=-1)) <= 1 + 3


def test_a_worse_priority_is_preempted_first_even_if_it_is_older():
    driver = Driver(blocks=2)
    worse = driver.add(prompt_of(2), 20, priority=1)
    driver.advance()
    better = driver.add(prompt_of(14, family=1), 8)
    driver.finish()
    assert list(driver.ends) == [better.key, worse.key]
    assert (worse.was_preempted, better.was_preempted) == (True, False)
    driver.assert_as_if_alone(worse, better)


def test_a_better_priority_does_not_wait_for_a_prefix_that_a_worse_one_computes():
    driver = Driver(blocks=200)
    driver.prefill_tokens = 24
    driver.add(prompt_of(2, family=9), 100)
    driver.advance()
    driver.add(prompt_of(900), 1)
    driver.advance()
    assert steps_to_next_token(driver, driver.add(prompt_of(250), 1, priority=-1)) <= 3


def test_a_stream_is_spared_long_chunks_of_its_own_priority_beside_a_worse_one():
    driver = Driver()
    driver.prefill_tokens = 24
    for priority in (0, 1):
        driver.add(prompt_of(2, priority), 30, priority=priority)
    driver.advance(3)
    driver.add(prompt_of(200, family=2), 1)
    driver.finish()
    assert max(step.token_count for step in driver.steps) == 2 + 24

"""A step costs what changed, and not how many streams run."""

import pytest

from headrace.backends.clock import ClockDevice
from headrace.options import EngineOptions
from headrace.requests.waker import Waker
from headrace.sampler.rows import Samples
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Capacity, Scheduler
from headrace.scheduling.sequence import TokenSequence
from tests.support.fake_device import FAIL, FakeGrammar
from tests.support.scheduler_driver import Driver, prompt_of
from tests.support.work import work_of


class Crowd:
    """Streams that are all two tokens into a block, with one step in flight."""

    def __init__(self, streams, **fields):
        self.scheduler, self.waker = Scheduler(Capacity(4096, 512, 1 << 14)), Waker()
        self.device = ClockDevice(1000, EngineOptions(device="fake:0"))
        self.keys = iter(range(1000))
        self.sequences = [self.arrive(**fields) for _ in range(streams)]
        self.in_flight = self.scheduler.plan()
        self.steps(3)

    def arrive(self, **fields):
        key, settings = next(self.keys), Settings(stop_token_ids=frozenset({0}))
        sequence = TokenSequence(key, list(prompt_of(18, key)), 100, settings, **fields)
        self.scheduler.add(sequence)
        return sequence

    def steps(self, count):
        for _ in range(count):
            step, self.in_flight = self.in_flight, self.scheduler.plan()
            self.device.enqueue_sample(step)
            self.waker.note(self.scheduler.commit(Samples([7] * len(step.rows), frozenset(), {})))


@pytest.mark.parametrize("fields", [{}, {"min_tokens": 50}, {"allowance": 50}], ids=str)
def test_a_step_in_which_nothing_changes_takes_the_same_python_for_any_crowd(fields):
    few, many = (work_of(Crowd(streams, **fields).steps, 5) for streams in (2, 400))
    assert few == many


def test_an_arrival_and_an_abort_take_the_same_python_for_any_crowd():
    def change(crowd):
        crowd.arrive()
        crowd.scheduler.abort(crowd.sequences[0].key)
        crowd.steps(5)

    assert work_of(change, Crowd(2)) == work_of(change, Crowd(400))


def test_streams_that_wait_for_credit_cost_a_step_nothing():
    def beside(held):
        crowd = Crowd(2)
        for _ in range(held):
            crowd.arrive(allowance=1)
        crowd.steps(3)
        return work_of(crowd.steps, 3)

    assert beside(400) == beside(0)


def test_each_kind_of_event_reaches_its_own_stream_in_a_steady_crowd():
    prompts = [prompt_of(3 + 2 * family, family) for family in range(6)]
    driver = Driver({prompts[1]: (5,) * 9 + (FAIL,), prompts[4]: (5,) * 11 + (2,)})
    stops = Settings(stop_token_ids=frozenset({2}))
    plain, failing, scored, aborted, stopping, last = (
        driver.add(prompt, 40, stops, logprobs=1 if prompt is prompts[2] else -1)
        for prompt in prompts
    )
    driver.advance(6)
    driver.abort(aborted)
    driver.finish()
    assert (failing.end, driver.output(failing)) == ("error", [5] * 9)
    assert (stopping.end, len(driver.output(aborted))) == ("stop", 6)
    driver.assert_as_if_alone(plain, scored, aborted, stopping, last)
    driver.assert_all_given_back()


def test_a_stream_that_resumes_goes_before_younger_ones_that_fill_the_step():
    driver = Driver(step_tokens=2)
    oldest = driver.add(prompt_of(1), 30, allowance=1)
    driver.finish()
    younger = [driver.add(prompt_of(1, family), 30) for family in (1, 2)]
    driver.advance(3)
    driver.scheduler.credit(oldest, 29)
    driver.advance(5)
    assert len(driver.output(oldest)) == 5
    driver.finish()
    driver.assert_as_if_alone(oldest, *younger)


def test_a_first_token_is_urgent_and_the_next_is_not():
    crowd = Crowd(2)
    newcomer = crowd.arrive()
    crowd.steps(1)
    steps = crowd.in_flight, crowd.scheduler.plan()
    gains = [crowd.scheduler.commit(Samples([7] * len(s.rows), frozenset(), {})) for s in steps]
    assert [each.urgent for each in gains] == [[newcomer], []]


def test_the_last_block_goes_to_an_older_stream_that_is_not_steady():
    driver = Driver(blocks=3)
    older = driver.add(prompt_of(12), 10, grammar=FakeGrammar(99))
    younger = driver.add(prompt_of(12, family=1), 10)
    driver.finish()
    assert driver.scheduler.preemptions == 0
    driver.assert_as_if_alone(older, younger)

"""Drafts from a sequence's own text, which must never change a token."""

import pytest

from headrace import AsyncEngine, SamplingParams
from headrace.sampler.settings import Settings
from headrace.scheduling.drafter import MOST_DRAFTED, Drafter
from tests.support import SMOLLM
from tests.support.fake_device import together
from tests.support.scheduler_driver import Driver, prompt_of

PROMPT = prompt_of(60)
COPY = {PROMPT: PROMPT[5:]}
CODE = "".join(
    f"def scale_{n}(values):\n    return [{n} * v for v in values]\n\n" for n in range(4)
)


def run(scripts, max_tokens=50, settings=None, streams=1, **fields):
    driver = Driver(scripts, slots=16, speculate=True)
    sequences = [driver.add(PROMPT, max_tokens, settings, **fields) for _ in range(streams)]
    driver.finish()
    driver.assert_as_if_alone(*sequences)
    driver.assert_all_given_back()
    return driver


def test_copy_takes_a_few_steps_and_drafts_grow():
    driver = run(COPY, logprobs=1)
    assert len(driver.steps) < 12
    assert max(len(step.rows) for step in driver.steps) == MOST_DRAFTED + 1


def test_stop_token_inside_an_accepted_draft_ends_it_there():
    driver = run(COPY, settings=Settings(stop_token_ids=frozenset({PROMPT[25]})))
    assert driver.scheduler.drafted_tokens > driver.scheduler.accepted_tokens > 0


def test_rejected_positions_never_enter_the_prefix_index():
    driver = run({PROMPT: PROMPT[5:22]})
    assert driver.scheduler.drafted_tokens > driver.scheduler.accepted_tokens
    as_drafted = driver.add((*PROMPT, *PROMPT[5:40]), 5)
    driver.finish()
    assert as_drafted.cached_tokens == 64
    driver.assert_as_if_alone(as_drafted)


@pytest.mark.parametrize(
    "fields", [{"settings": Settings(presence_penalty=1.0)}, {"min_tokens": 50}, {"streams": 5}]
)
def test_nothing_is_drafted_under_penalties_unmet_min_tokens_or_a_crowd(fields):
    scheduler = run(COPY, **fields).scheduler
    # The last of a crowd is alone for a step or two, too close to its end to draft.
    assert scheduler.drafted_tokens == 0


def test_drafter_rests_for_longer_after_each_miss_and_repeats_a_loop():
    tokens = [1, 2] * 4
    drafter, rests = Drafter(tokens), []
    assert drafter.propose() == [1, 2, 1]
    for _ in range(3):
        drafter.learn(3, 0)
        before = len(tokens)
        while not drafter.propose():
            tokens.append(tokens[-2])
        rests.append(len(tokens) - before)
    assert rests == [2, 4, 8]


@pytest.mark.anyio
async def test_real_model_gives_the_same_tokens_and_logprobs():
    requests = [
        (CODE, SamplingParams(max_tokens=40, logprobs=2, **fields))
        for fields in ({"temperature": 0, "stop": "_6"}, {"seed": 1}, {"regex": "[^#]*", "seed": 2})
    ]
    outcomes = []
    for speculate in (False, True):
        async with AsyncEngine(SMOLLM, device="cpu", speculate=speculate) as engine:
            outcomes.append([result.choices for result in await together(engine, requests)])
            stats = engine.stats()
    assert outcomes[0] == outcomes[1]
    assert stats.drafted_tokens > stats.accepted_tokens > 10

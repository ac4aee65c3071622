import math

import pytest
import torch

from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from tests.support.samplers import sample

PROBABILITIES = (0.1, 0.4, 0.2, 0.2, 0.1)
# Shifted, so that logits passed off as logprobs would show.
LOGITS = [math.log(p) + 7 for p in PROBABILITIES]


def as_probabilities(scores):
    top = [(token, round(math.exp(logprob), 4)) for token, logprob in scores.top]
    return round(math.exp(scores.logprob), 4), scores.rank, top


def test_each_row_gets_the_alternatives_it_asked_for_with_ties_by_id(make_sampler):
    sampler = make_sampler(4, 5)
    for slot in range(4):
        sampler.set_up(SlotSetup(slot, Settings(temperature=0.0)))
    rows = [Row(0, 0), *(Row(slot, 0, alternatives=n) for slot, n in ((1, 0), (2, 2), (3, 20)))]

    scores = sample(sampler, [LOGITS] * 4, rows).scores

    assert {row: as_probabilities(value) for row, value in scores.items()} == {
        1: (0.4, 1, []),
        2: (0.4, 1, [(1, 0.4), (2, 0.2)]),
        3: (0.4, 1, [(1, 0.4), (2, 0.2), (3, 0.2), (0, 0.1), (4, 0.1)]),
    }


def test_logprobs_are_the_models_own_unless_processed_ones_are_asked_for(make_sampler):
    sampler = make_sampler(2, 5)
    for slot, processed in enumerate((False, True)):
        settings = Settings(
            temperature=0.5, top_k=1, bias=((4, 9.0),), processed_logprobs=processed
        )
        sampler.set_up(SlotSetup(slot, settings))

    samples = sample(sampler, [LOGITS] * 2, [Row(slot, 0, alternatives=2) for slot in range(2)])

    assert samples.token_ids == [4, 4]
    assert as_probabilities(samples.scores[0]) == (0.1, 4, [(1, 0.4), (2, 0.2)])
    assert as_probabilities(samples.scores[1]) == (1.0, 1, [(4, 1.0)])


def test_processed_logprobs_of_a_greedy_row_take_the_bias_and_no_filter(make_sampler):
    sampler = make_sampler(1, 5)
    settings = Settings(temperature=0, top_k=1, bias=((0, math.log(11)),), processed_logprobs=True)
    sampler.set_up(SlotSetup(0, settings))

    scores = sample(sampler, [LOGITS], [Row(0, 0, alternatives=2)]).scores[0]

    assert as_probabilities(scores) == (0.55, 1, [(0, 0.55), (1, 0.2)])


def test_prompt_tokens_are_scored_raw_beside_the_draw_of_the_same_slot(make_sampler):
    sampler = make_sampler(1, 5)
    sampler.set_up(SlotSetup(0, Settings(top_k=1, bias=((4, 9.0),), processed_logprobs=True)))
    rows = [Row(0, 1, target=3, alternatives=1), Row(0, 2, target=0, alternatives=0), Row(0, 3)]

    samples = sample(sampler, [LOGITS] * 3, rows)

    assert samples.token_ids == [3, 0, 4]
    assert as_probabilities(samples.scores[0]) == (0.2, 2, [(1, 0.4)])
    assert as_probabilities(samples.scores[1]) == (0.1, 4, [])


def test_impossible_prompt_token_scores_minus_infinity_and_is_no_alternative(make_sampler):
    sampler = make_sampler(1, 3)
    sampler.set_up(SlotSetup(0, Settings()))

    samples = sample(sampler, [[0.0, -math.inf, 0.0]], [Row(0, 1, target=1, alternatives=3)])

    assert not samples.failed
    assert samples.scores[0].logprob == -math.inf
    assert as_probabilities(samples.scores[0]) == (0.0, 3, [(0, 0.5), (2, 0.5)])


def test_very_unlikely_token_keeps_an_exact_logprob_and_rank(make_sampler):
    sampler = make_sampler(1, 3000)
    sampler.set_up(SlotSetup(0, Settings()))

    scores = sample(sampler, -torch.arange(3000.0)[None], [Row(0, 1, 2500, 0)]).scores[0]

    assert scores.logprob == pytest.approx(-2500 + math.log(1 - 1 / math.e), abs=1e-3)
    assert scores.rank == 2501

"""Bias, banned stop tokens, grammar masks and penalties, and the slot that holds their state."""

import math

import pytest
import torch

from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from tests.support.samplers import distribution, masks_allowing, sample


def softmax(*logits):
    total = sum(map(math.exp, logits))
    return pytest.approx({i: math.exp(logit) / total for i, logit in enumerate(logits)}, rel=1e-4)


def greedy(**settings):
    return Settings(temperature=0.0, **settings)


def draws(sampler, logits, count, slot=0):
    return [sample(sampler, [logits], [Row(slot, at)]).token_ids[0] for at in range(count)]


def test_repetition_penalty_lowers_prompt_and_output_tokens_once(make_sampler):
    drawn_from = distribution(
        make_sampler, [2.0, -1.0, 3.0, 1.0], prompt=[0, 0, 1], output=[2, 2], repetition_penalty=2
    )
    assert drawn_from == softmax(1, -2, 1.5, 1)


def test_presence_and_frequency_penalties_count_the_output_alone(make_sampler):
    drawn_from = distribution(
        make_sampler,
        [1.0, 1.0, 1.0, 1.0],
        prompt=[0, 0, 1],
        output=[1, 2, 2, 2],
        presence_penalty=-0.25,
        frequency_penalty=0.5,
    )
    assert drawn_from == softmax(1, 0.75, -0.25, 1)


def test_bias_comes_before_the_penalties_and_temperature_after(make_sampler):
    drawn_from = distribution(
        make_sampler,
        [-1.0, 0.5],
        output=[0],
        bias=((0, 5.0), (1, -0.25)),
        repetition_penalty=2,
        frequency_penalty=1,
        temperature=0.5,
    )
    assert drawn_from == softmax(((-1 + 5) / 2 - 1) / 0.5, (0.5 - 0.25) / 0.5)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"frequency_penalty": 1.0}, [0, 0, 1, 2, 0]),
        ({"presence_penalty": 2.0}, [0, 1, 2, 0, 0]),
        ({"repetition_penalty": 3.0}, [0, 1, 2, 0, 0]),
    ],
    ids=str,
)
def test_drawn_token_is_penalised_in_the_very_next_step(make_sampler, penalty, expected):
    sampler = make_sampler(1, 3)
    sampler.set_up(SlotSetup(0, greedy(**penalty)))
    assert draws(sampler, [3.0, 1.8, 1.1], 5) == expected


def test_scoring_a_prompt_token_does_not_count_as_drawing_it(make_sampler):
    sampler = make_sampler(1, 2)
    sampler.set_up(SlotSetup(0, greedy(presence_penalty=2.0)))
    sample(sampler, [[1.0, 0.0]], [Row(0, 1, target=0, alternatives=0)])
    assert draws(sampler, [1.0, 0.0], 2) == [0, 1]


def test_stop_tokens_are_banned_only_in_rows_that_ask_whatever_their_bias(make_sampler):
    sampler = make_sampler(2, 100)
    for slot in range(2):
        settings = greedy(stop_token_ids=frozenset({0, 99}), bias=((99, 100.0),))
        sampler.set_up(SlotSetup(slot, settings))
    logits = -torch.arange(100.0).repeat(2, 1) / 100

    samples = sample(sampler, logits, [Row(0, 0, ban_stop_tokens=True), Row(1, 0)])

    assert samples.token_ids == [1, 99]


def test_each_mask_binds_its_own_row_and_outranks_bias_and_filters(make_sampler):
    sampler = make_sampler(4, 70)
    for slot in range(4):
        sampler.set_up(SlotSetup(slot, Settings(top_k=1, bias=((5, 100.0), (31, -100.0)))))
    masks = masks_allowing({3: [31], 0: [32, 69], 2: [0, 63]}, 70)

    rows = [Row(slot, 0) for slot in range(4)]
    samples = sample(sampler, torch.arange(70.0).repeat(4, 1), rows, masks)

    assert samples.token_ids == [69, 5, 63, 31]


def test_padding_past_the_vocabulary_is_neither_drawn_nor_counted(make_sampler):
    sampler = make_sampler(2, 3)
    sampler.set_up(SlotSetup(0, greedy()))
    sampler.set_up(SlotSetup(1, Settings()))
    logits = [[0.0, 0.0, 0.0, 50.0, math.nan]] * 2

    samples = sample(sampler, logits, [Row(slot, 0, alternatives=5) for slot in range(2)])

    assert not samples.failed
    assert max(samples.token_ids) < 3
    for scores in (samples.scores[0], samples.scores[1]):
        assert dict(scores.top) == pytest.approx(dict.fromkeys(range(3), -math.log(3)))


def test_taking_a_slot_forgets_its_last_user(make_sampler):
    sampler = make_sampler(1, 5)
    logits = [4.0, 3.9, 3.8, 3.7, 0.0]
    first = greedy(bias=((4, 1.0),), stop_token_ids=frozenset({2}), repetition_penalty=2.0)
    sampler.set_up(SlotSetup(0, first, prompt=[0], output=[1]))
    assert draws(sampler, logits, 2) == [2, 3]

    second = greedy(repetition_penalty=2.0, frequency_penalty=1.0, processed_logprobs=True)
    sampler.set_up(SlotSetup(0, second))
    scores = sample(sampler, [logits], [Row(0, 0, alternatives=5, ban_stop_tokens=True)]).scores[0]

    assert {token: math.exp(logprob) for token, logprob in scores.top} == softmax(*logits)


def test_sampling_leaves_the_logits_as_they_were(make_sampler):
    sampler = make_sampler(1, 3)
    settings = Settings(bias=((0, 1.0),), top_k=1, repetition_penalty=2, processed_logprobs=True)
    sampler.set_up(SlotSetup(0, settings, prompt=[1]))
    logits = torch.tensor([[1.0, 2.0, 3.0]])

    sample(sampler, logits, [Row(0, 0, alternatives=1)], masks_allowing({0: [0, 1]}, 3))

    assert logits.tolist() == [[1.0, 2.0, 3.0]]

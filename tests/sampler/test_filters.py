"""Temperature, top-k, top-p and min-p."""

import math

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from tests.support.samplers import distribution, sample

# Out of order, so that a filter cannot pass by keeping the lowest ids.
LOGITS = [math.log(p) for p in (0.1, 0.4, 0.05, 0.3, 0.15)]
TIED = [0.0, 4.0, 4.0, 4.0, 1.0]


def shares(weights):
    total = sum(weights.values())
    return pytest.approx({token: weight / total for token, weight in weights.items()}, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, {0: 10, 1: 40, 2: 5, 3: 30, 4: 15}),
        ({"temperature": 0.5}, {0: 100, 1: 1600, 2: 25, 3: 900, 4: 225}),
        ({"top_k": 1}, {1: 1}),
        ({"top_k": 3}, {1: 40, 3: 30, 4: 15}),
        ({"top_p": 0.69}, {1: 40, 3: 30}),
        ({"top_p": 0.71}, {1: 40, 3: 30, 4: 15}),
        ({"top_p": 0.0}, {1: 1}),
        ({"min_p": 0.3}, {1: 40, 3: 30, 4: 15}),
        ({"min_p": 1.0}, {1: 1}),
        # Two tokens hold 70% of the row, but 82% of its best three and 88% once it is cooled.
        ({"top_k": 3, "top_p": 0.8}, {1: 40, 3: 30}),
        ({"temperature": 0.5, "top_p": 0.8}, {1: 16, 3: 9}),
        ({"temperature": 0.5, "min_p": 0.3}, {1: 16, 3: 9}),
        # With min-p first, top-p would see the best three alone and keep two.
        ({"top_p": 0.8, "min_p": 0.3}, {1: 40, 3: 30, 4: 15}),
    ],
    ids=str,
)
def test_filters_leave_the_distribution_worked_out_by_hand(make_sampler, settings, weights):
    assert distribution(make_sampler, LOGITS, **settings) == shares(weights)


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.1}, {"min_p": 1.0}], ids=str)
def test_cut_off_keeps_everything_that_ties_with_it(make_sampler, settings):
    assert distribution(make_sampler, TIED, **settings) == shares({1: 1, 2: 1, 3: 1})


def test_top_p_stops_where_the_mass_is_exactly_reached(make_sampler):
    # The two best weigh 1 each, and four more weigh a hair under a half.
    logits = [0.0, 0.0, *[math.log(0.499)] * 4]
    assert distribution(make_sampler, logits, top_p=0.5) == shares({0: 1, 1: 1})


def test_top_k_past_the_possible_tokens_keeps_just_those(make_sampler):
    logits = [-math.inf, 1.0, -math.inf, 1.0, -math.inf]
    assert distribution(make_sampler, logits, top_k=4, top_p=0.99) == shares({1: 1, 3: 1})


def test_greedy_takes_the_lowest_tied_id_beside_sampled_rows(make_sampler):
    sampler = make_sampler(3, 5000)
    for slot, temperature in enumerate((0.0, 1.0, 0.0)):
        sampler.set_up(SlotSetup(slot, Settings(temperature=temperature)))
    logits = torch.full((3, 5000), -30.0)
    logits[:2, [4999, 70, 2100]] = 4.0
    logits[2, 10], logits[2, 4000] = -0.0, 0.0

    tokens = sample(sampler, logits, [Row(slot, 0) for slot in range(3)]).token_ids

    assert (tokens[0], tokens[2]) == (70, 10)
    assert tokens[1] in (70, 2100, 4999)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tiny_top_p_draws_the_winner(make_sampler, dtype):
    logits = torch.rand(1000, generator=torch.Generator().manual_seed(0))
    logits[617] = 1.5  # Under 0.3% of the mass, so only the filter can make it win.
    sampler = make_sampler(4, 1000)
    for slot, top_p in enumerate((1e-3, 1e-5, 1e-9, 1e-60)):
        sampler.set_up(SlotSetup(slot, Settings(top_p=top_p, noise_key=slot)))

    records = sampler.sample(logits.to(dtype).repeat(4, 1), [Row(slot, 0) for slot in range(4)])

    assert records[:, 0].tolist() == [617] * 4


@pytest.mark.parametrize("temperature", [1e-6, 1e-40, 5e-324])
def test_vanishing_temperature_leaves_the_best_token(make_sampler, temperature):
    logits = [-1e30, 29.99, 30.0, -5.0]
    assert distribution(make_sampler, logits, temperature=temperature, top_p=0.9) == {2: 1.0}


def test_huge_temperature_evens_out_what_top_k_keeps(make_sampler):
    kept = distribution(make_sampler, LOGITS, temperature=1e6, top_k=2)
    assert kept == shares({1: 1, 3: 1})


def test_logits_at_the_ends_of_float32_do_not_overflow(make_sampler):
    logits = [-3e38, 3e38, 0.0, 3e38]
    assert distribution(make_sampler, logits, temperature=0.5, top_p=0.9) == shares({1: 1, 3: 1})


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 1.0, 12, 1.0, 0.0),
        (1.0, 0.7, 0, 0.8, 0.0),
        (1.0, 1.3, 0, 1.0, 0.1),
        (1.3, 1.5, 300, 0.95, 0.0),
        (0.8, 2.0, 50, 0.9, 0.02),
    ],
)
def test_filters_match_transformers(make_sampler, penalty, temperature, top_k, top_p, min_p):
    logits = 3 * torch.randn(3000, generator=torch.Generator().manual_seed(top_k))
    seen = [*logits.topk(6).indices[::2].tolist(), int(logits.argmin())]
    scores = logits[None].clone()
    for processor in (
        RepetitionPenaltyLogitsProcessor(penalty),
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = processor(torch.tensor([seen]), scores)
    values, tokens = scores[0].softmax(0).topk(20)
    expected = {t: p for t, p in zip(tokens.tolist(), values.tolist(), strict=True) if p}

    assert distribution(
        make_sampler,
        logits,
        prompt=seen,
        repetition_penalty=penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    ) == pytest.approx(expected, rel=1e-4)

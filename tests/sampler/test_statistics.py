"""Many draws against the distribution they should follow. The noise is seeded, so none is flaky."""

import numpy as np
import pytest
import torch
from scipy import stats

from headrace.sampler.params import SamplingParams
from headrace.sampler.reference import gumbel_noise
from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings, settings_for_choices
from tests.support.samplers import sample

DRAWS = 20_000
SIGNIFICANCE = 1e-3
# Several of the native sampler's chunks, so that its skipping of hopeless ones is put to work.
LOGITS = np.random.default_rng(0).uniform(0, 4, 200)


def probabilities(temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    weights = np.exp(LOGITS / temperature)
    kept = np.argsort(-weights)[:top_k]
    mass_above = np.cumsum(weights[kept]) - weights[kept]
    kept = kept[mass_above < top_p * weights[kept].sum()]
    kept = kept[weights[kept] >= min_p * weights.max()]
    return np.bincount(kept, weights[kept], len(LOGITS)) / weights[kept].sum()


def fit(tokens, expected):
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    return stats.chisquare(counts[expected > 0], len(tokens) * expected[expected > 0]).pvalue


def draw(make_sampler, all_settings, positions):
    """[len(all_settings), len(positions)] tokens."""
    sampler = make_sampler(len(all_settings), len(LOGITS))
    for slot, settings in enumerate(all_settings):
        sampler.set_up(SlotSetup(slot, settings))
    rows = [Row(slot, position) for slot in range(len(all_settings)) for position in positions]
    logits = torch.tensor(LOGITS, dtype=torch.float32).expand(len(rows), -1)
    return np.reshape(sample(sampler, logits, rows).token_ids, (len(all_settings), -1))


def seeded(seed, n=1):
    params = SamplingParams(seed=seed, n=n)
    return settings_for_choices(params, SamplingParams(), frozenset(), len(LOGITS))


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6, "top_k": 40}, {"temperature": 1.5, "top_p": 0.8}, {"min_p": 0.2}],
    ids=str,
)
def test_draws_across_positions_follow_the_distribution(make_fast_sampler, settings):
    (tokens,) = draw(make_fast_sampler, [Settings(noise_key=1, **settings)], range(DRAWS))
    assert fit(tokens, probabilities(**settings)) > SIGNIFICANCE


def test_draws_across_consecutive_seeds_follow_the_distribution(make_fast_sampler):
    tokens = draw(make_fast_sampler, [seeded(seed)[0] for seed in range(6000)], [5])
    assert fit(tokens.ravel(), probabilities()) > SIGNIFICANCE


def test_a_slightly_wrong_temperature_would_be_rejected(make_fast_sampler):
    (tokens,) = draw(make_fast_sampler, [Settings(noise_key=1, temperature=1.15)], range(DRAWS))
    assert fit(tokens, probabilities()) < SIGNIFICANCE


def test_neighbouring_positions_and_choices_are_independent(make_fast_sampler):
    first, second = draw(make_fast_sampler, seeded(7, n=2), range(DRAWS)) % 8

    for pair in ((first, second), (first[::2], first[1::2]), (first[1:], second[:-1])):
        table = stats.contingency.crosstab(*pair).count
        assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE


def test_reference_noise_is_gumbel():
    noise = gumbel_noise(key=3, position=9, vocab_size=200_000).numpy()
    assert stats.kstest(noise, "gumbel_r").pvalue > SIGNIFICANCE
    assert stats.kstest(noise * 1.03, "gumbel_r").pvalue < SIGNIFICANCE


def test_long_tail_of_unlikely_tokens_gets_its_share(make_fast_sampler):
    # Each has one chance in 200,000, which noise cut off at 16 bits would never give it.
    logits = torch.zeros(20_001)
    logits[0] = np.log(9 * 20_000)
    sampler = make_fast_sampler(1, len(logits))
    sampler.set_up(SlotSetup(0, Settings(noise_key=2)))
    batch = logits.repeat(100, 1)

    from_tail = sum(
        np.count_nonzero(sample(sampler, batch, [Row(0, at + i) for i in range(100)]).token_ids)
        for at in range(0, 2000, 100)
    )

    assert stats.binomtest(int(from_tail), 2000, 0.1).pvalue > SIGNIFICANCE

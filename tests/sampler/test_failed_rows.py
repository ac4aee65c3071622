"""A row with no usable distribution is flagged, and its neighbours are not disturbed."""

import math

import pytest
import torch

from headrace.sampler.rows import Row, SlotSetup
from headrace.sampler.settings import Settings
from tests.support.samplers import masks_allowing, sample

VOCAB = 333


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("where", "value"),
    [
        (slice(None), math.nan),
        (VOCAB - 1, math.nan),
        (100, -math.nan),
        (7, math.inf),
        (slice(None), -math.inf),
    ],
    ids=["all NaN", "last NaN", "negative NaN", "plus infinity", "all minus infinity"],
)
def test_broken_row_fails_alone(make_sampler, temperature, where, value):
    sampler = make_sampler(2, VOCAB)
    for slot in range(2):
        sampler.set_up(SlotSetup(slot, Settings(temperature=temperature, top_k=50, top_p=0.9)))
    logits = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(0))
    rows = [Row(slot, 3, alternatives=2) for slot in range(2)]
    alone = sample(sampler, logits[1:], rows[1:])

    logits[0, where] = value
    samples = sample(sampler, logits, rows)

    assert samples.failed == {0}
    assert samples.token_ids == [0, *alone.token_ids]
    assert samples.scores[1] == alone.scores[0]


def test_row_with_nothing_allowed_fails_alone(make_sampler):
    sampler = make_sampler(3, VOCAB)
    for slot in range(3):
        sampler.set_up(SlotSetup(slot, Settings(stop_token_ids=frozenset({9}))))
    rows = [Row(0, 0), Row(1, 0, ban_stop_tokens=True), Row(2, 0)]
    # The first mask allows only a bit that lies past the vocabulary.
    masks = masks_allowing({0: [VOCAB], 1: [9], 2: [9]}, VOCAB)

    samples = sample(sampler, torch.zeros(3, VOCAB), rows, masks)

    assert samples.failed == {0, 1}
    assert samples.token_ids == [0, 0, 9]


def test_mask_does_not_hide_a_nan(make_sampler):
    sampler = make_sampler(1, 2)
    sampler.set_up(SlotSetup(0, Settings()))
    masks = masks_allowing({0: [0]}, 2)
    assert sample(sampler, [[1.0, math.nan]], [Row(0, 0)], masks).failed == {0}


def test_scored_prompt_row_with_a_nan_fails(make_sampler):
    sampler = make_sampler(1, 2)
    sampler.set_up(SlotSetup(0, Settings()))
    assert sample(sampler, [[math.nan, 1.0]], [Row(0, 1, target=1, alternatives=0)]).failed == {0}

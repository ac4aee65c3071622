"""Random batches that mix every setting."""

import random

import numpy as np
import pytest
import torch

from headrace.sampler.reference import ReferenceSampler
from headrace.sampler.rows import DRAW, NO_LOGPROBS, Row, SlotSetup
from headrace.sampler.settings import Settings
from tests.support.samplers import masks_allowing, sample


def random_setup(rng, slot, vocab_size):
    def tokens(most):
        return rng.choices(range(vocab_size), k=rng.randint(0, most))

    top_k = rng.choice((0, 0, 1, 5, 50, 900, 20_000))
    settings = Settings(
        temperature=rng.choice((0.0, 0.3, 0.8, 1.0, 2.0)),
        top_k=top_k if top_k < vocab_size else 0,
        top_p=rng.choice((1.0, 1.0, 0.3, 0.9, 0.99)),
        min_p=rng.choice((0.0, 0.0, 0.001, 0.1)),
        repetition_penalty=rng.choice((1.0, 1.0, 0.7, 1.3)),
        presence_penalty=rng.choice((0.0, 0.0, -1.0, 1.5)),
        frequency_penalty=rng.choice((0.0, 0.0, 0.5)),
        noise_key=rng.getrandbits(64),
        bias=tuple({token: rng.uniform(-5, 15) for token in tokens(3)}.items()),
        stop_token_ids=frozenset(tokens(3)),
        processed_logprobs=rng.random() < 0.5,
    )
    return SlotSetup(slot, settings, tokens(40), tokens(20))


def random_batch(rng, slots, vocab_size):
    rows = [
        Row(
            slot,
            position=rng.randrange(200_000),
            target=rng.randrange(vocab_size) if rng.random() < 0.15 else DRAW,
            alternatives=rng.choice((NO_LOGPROBS, 0, 3, 20)),
            ban_stop_tokens=rng.random() < 0.3,
        )
        for slot in rng.sample(range(slots), slots)
    ]
    numbers = np.random.default_rng(rng.getrandbits(32))
    logits = torch.from_numpy(3 * numbers.standard_normal((slots, vocab_size + 5), np.float32))
    logits[::2] = logits[::2].bfloat16()  # Full of ties, as a half-precision model's are.
    allowed = {
        index: np.flatnonzero(numbers.random(vocab_size) < rng.choice((0.05, 0.7)))
        for index, row in enumerate(rows)
        if row.target == DRAW and rng.random() < 0.3
    }
    return logits, rows, masks_allowing(allowed, vocab_size) if allowed else None


def assert_same(actual, expected):
    assert actual.token_ids == expected.token_ids
    assert actual.failed == expected.failed
    for row in expected.scores.keys() - expected.failed:
        got, wanted = actual.scores[row], expected.scores[row]
        assert got.rank == wanted.rank
        assert got.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert list(dict(got.top)) == list(dict(wanted.top))
        assert dict(got.top) == pytest.approx(dict(wanted.top), abs=1e-4)


@pytest.mark.parametrize(
    ("vocab_size", "slots", "steps"),
    [(1, 4, 1), (31, 12, 3), (1000, 16, 3), (10_257, 6, 2), (262_144, 2, 1)],
)
def test_mixed_batches_match_the_reference(make_kernel_sampler, vocab_size, slots, steps):
    rng = random.Random(vocab_size)
    sampler, reference = make_kernel_sampler(slots, vocab_size), ReferenceSampler(slots, vocab_size)
    for step in range(steps):
        # After the first step, a few slots change hands and the rest carry their counts on.
        for slot in rng.sample(range(slots), slots // 4 if step else slots):
            setup = random_setup(rng, slot, vocab_size)
            sampler.set_up(setup)
            reference.set_up(setup)
        batch = random_batch(rng, slots, vocab_size)
        assert_same(sample(sampler, *batch), sample(reference, *batch))


def test_row_gives_the_same_record_alone_in_another_slot(make_sampler):
    rng = random.Random(0)
    crowd, solo = make_sampler(8, 1000), make_sampler(1, 1000)
    setups = [random_setup(rng, slot, 1000) for slot in range(8)]
    for setup in setups:
        crowd.set_up(setup)
    logits, rows, _ = random_batch(rng, 8, 1000)
    together = sample(crowd, logits, rows)

    for index, row in enumerate(rows):
        setup = setups[row.slot]
        solo.set_up(SlotSetup(0, setup.settings, setup.prompt, setup.output))
        alone = sample(solo, logits[index : index + 1], [row._replace(slot=0)])
        assert alone.token_ids == [together.token_ids[index]]
        assert alone.scores.get(0) == together.scores.get(index)


def test_step_may_have_no_rows(make_sampler):
    assert sample(make_sampler(1, 10), torch.empty(0, 10), []).token_ids == []

"""Rows whose cut-off lies among thousands of tokens."""

import collections
import math

import pytest
import torch
from triton.runtime import interpreter

from headrace.sampler.reference import ReferenceSampler
from headrace.sampler.rows import NO_LOGPROBS, Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton import sampler as triton_sampler
from tests.support.gpu import ON_CARD
from tests.support.samplers import GpuSampler, sample

ALMOST_ONE = 1 - 2**-24
REAL_VOCAB = 151_936


def normal(size, spread=1.0):
    return spread * torch.randn(size, generator=torch.Generator().manual_seed(size))


def draw(make_sampler, logits, alternatives, **settings):
    sampler = make_sampler(1, len(logits))
    sampler.set_up(SlotSetup(0, Settings(processed_logprobs=True, **settings)))
    return sample(sampler, logits[None], [Row(0, 0, alternatives=alternatives)])


CASES = {
    "flat": (normal(3000), {"top_p": 0.9}),
    "flat with min-p": (normal(2000), {"top_p": 0.9, "min_p": 0.05}),
    "no share": (normal(2000, 1e-6), {"top_p": 0.0}),
    "all but nothing": (normal(2000, 0.1), {"top_p": ALMOST_ONE}),
    "runs of ties": (normal(3000).mul(4).round() / 4, {"top_p": 0.6}),
    "all equal": (torch.full((3000,), -2.5), {"top_p": 0.01}),
    "both zeros": (torch.tensor([0.0, -0.0, -math.inf, -0.01] * 500), {"top_p": 0.2}),
    "huge temperature": (normal(2000, 300), {"top_p": 0.9, "temperature": 1e6}),
    "close together": (normal(3000, 1e-4), {"top_p": 0.5}),
    # The last two have more candidates than the Triton sampler can list.
    "crowd under a few": (torch.cat([1 + normal(8500, 3e-7), 6 + normal(9)]), {"top_p": 0.6}),
    "wide top-k": (normal(8500, 0.5), {"top_k": 5000, "top_p": 0.9}),
}


@pytest.mark.parametrize("case", CASES)
def test_flat_row_keeps_exactly_the_tokens_of_the_reference(make_kernel_sampler, case):
    logits, settings = CASES[case]
    got = draw(make_kernel_sampler, logits, 0, **settings)
    wanted = draw(ReferenceSampler, logits, 0, **settings)

    assert got.token_ids == wanted.token_ids
    # One token more or less in the distribution would move a logprob by over 5e-5.
    assert got.scores[0].logprob == pytest.approx(wanted.scores[0].logprob, abs=1e-5)


@pytest.mark.kernels
def test_record_does_not_depend_on_how_many_programs_weigh_the_row(monkeypatch):
    logits = normal(5000)
    one_for_each_tile = draw(GpuSampler, logits, 0, top_p=0.8)

    monkeypatch.setattr(triton_sampler, "_WEIGHING_PROGRAMS", 2)

    assert draw(GpuSampler, logits, 0, top_p=0.8) == one_for_each_tile


@pytest.fixture
def words_read(monkeypatch):
    """For each launch, how many words each of its programs loads in Triton's interpreter."""
    builder, launches = interpreter.interpreter_builder, []
    start, load = builder.set_grid_dim, builder.create_masked_load

    def counted_start(*grid):
        launches.append(collections.Counter())
        start(*grid)

    def counted_load(pointers, mask, *args, **options):
        launches[-1][builder.grid_idx] += int(mask.data.sum())
        return load(pointers, mask, *args, **options)

    monkeypatch.setattr(builder, "set_grid_dim", counted_start)
    monkeypatch.setattr(builder, "create_masked_load", counted_load)
    return launches


@pytest.mark.kernels
@pytest.mark.skipif(ON_CARD, reason="only the interpreter can count loads")
@pytest.mark.parametrize("spread", [1.0, pytest.param(0.0, marks=pytest.mark.families)])
def test_no_program_reads_much_of_a_flat_row(words_read, spread):
    logits = normal(REAL_VOCAB, spread)

    tokens = draw(GpuSampler, logits, NO_LOGPROBS, top_p=0.95).token_ids

    assert tokens == draw(ReferenceSampler, logits, NO_LOGPROBS, top_p=0.95).token_ids
    busiest = [max(programs.values()) for programs in words_read]
    assert sum(programs.total() for programs in words_read) > REAL_VOCAB
    assert sum(busiest) < REAL_VOCAB / 6


@pytest.mark.kernels
@pytest.mark.skipif(ON_CARD, reason="only the interpreter can count loads")
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5}], ids=str)
def test_row_that_needs_no_weighing_pays_one_word_for_each_round(words_read, settings):
    draw(GpuSampler, normal(1000), NO_LOGPROBS, top_p=0.9, **settings)

    _, _, first_round, second_round, _, _ = words_read
    assert [*first_round.values(), *second_round.values()] == [1, 1]

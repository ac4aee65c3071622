"""Which graph a step takes, and what its padding costs."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.cuda.batch import prefill_tiles, span_tiles
from headrace.backends.cuda.buckets import Bucket, StepBuckets
from headrace.backends.cuda.start_up import DEFAULT_MAX_RUNNING, DEFAULT_STEP_TOKENS
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import Span, Step

pytestmark = pytest.mark.kernels

USUAL = Capacity(1, DEFAULT_MAX_RUNNING, DEFAULT_STEP_TOKENS)


def step_of(lengths, logit_rows):
    spans = [Span(slot, 0, (0,) * length, ()) for slot, length in enumerate(lengths)]
    return Step.of(spans, range(logit_rows), ())


def test_usual_limits_take_seventy_graphs_of_the_layers_and_pad_little():
    buckets = StepBuckets(USUAL)
    assert (len(buckets.decode), len(buckets.mixed)) == (27, 43)
    for kind, stride in ((buckets.decode, 8), (buckets.mixed, 32)):
        for smaller, larger in pairwise(kind):
            assert 0 < larger.tokens - smaller.tokens <= max(stride, smaller.tokens / 8)


@pytest.mark.parametrize(
    ("lengths", "logit_rows", "snapshots", "expected"),
    [
        ([1] * 9, 9, None, Bucket(16, 16, True)),
        ([1] * 9, 8, None, Bucket(16, 16, False)),
        ([300, 1], 1, None, Bucket(320, 256, False)),
        ([4096], 0, None, Bucket(4096, 256, False)),
        ([16, 1], 17, None, Bucket(24, 24, True)),
        ([17], 17, None, Bucket(32, 32, False)),
        ([2, 1], 3, 0, Bucket(4, 4, False)),
    ],
    ids=["decode", "a row short", "chunk", "full", "drafts", "scored prompt", "recurrent"],
)
def test_step_takes_the_smallest_bucket_of_its_kind(lengths, logit_rows, snapshots, expected):
    buckets = StepBuckets(Capacity(1, USUAL.slots, USUAL.step_tokens, snapshots))
    assert buckets.holding(step_of(lengths, logit_rows)) == expected


@pytest.mark.parametrize(("slots", "step_tokens"), [(1, 1), (3, 70), (70, 3), (1100, 9000)])
def test_head_is_never_larger_than_the_bucket_that_feeds_it(slots, step_tokens):
    buckets = StepBuckets(Capacity(1, slots, step_tokens))
    assert [b for b in buckets.mixed if buckets.row_size(b.rows) != b.rows] == []


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.sampled_from([1, 2, 9, 16]))
def test_prefill_tiles_cover_each_chunk_once_and_fit_the_tightest_bucket(lengths, size):
    expected, first = [], 0
    for length in lengths:
        if length > 1:
            expected += [[first + n, min(size, length - n)] for n in range(0, length, size)]
        first += length

    tiles = prefill_tiles(span_tiles(step_of(lengths, 0).spans), size)

    assert tiles.tolist() == expected[::-1]
    assert len(tiles) <= Bucket(sum(lengths), len(lengths), False).most_prefill_tiles(size)


@pytest.mark.parametrize(("lengths", "logit_rows"), [([9], 0), ([1, 1, 1], 0), ([4], 3)])
def test_step_beyond_the_limits_is_refused(lengths, logit_rows):
    with pytest.raises(ValueError, match="limits are 8 tokens and 2 of the others"):
        StepBuckets(Capacity(1, 2, 8)).holding(step_of(lengths, logit_rows))

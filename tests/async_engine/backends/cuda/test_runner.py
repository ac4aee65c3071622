"""Whole steps, through graphs and without, and how start-up deals out memory."""

import pytest
import torch

from headrace import LoadError
from headrace.backends.cuda import runner as cuda
from headrace.backends.cuda.runner import HEADROOM_BYTES, CudaRunner, pool_blocks
from headrace.options import EngineOptions
from headrace.scheduling.step import Span, Step
from tests.support.devices import (
    RandomTensors,
    all_logits,
    model_config,
    open_backend,
    random_tokens,
    row_errors,
)
from tests.support.gpu import DTYPES, open_gpu

pytestmark = pytest.mark.kernels

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


def open_runner(config, **options):
    options = EngineOptions(**{"max_running": 4, "step_tokens": 4} | options)
    return CudaRunner(open_gpu(), config, RandomTensors(), config.vocab_size, options)


def logits_of(runner):
    def run(step):
        runner.forward(step)
        return runner.logits.float().cpu().clone()

    return run


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_match_the_reference_as_graphs_and_launches_take_turns(dtype):
    features = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), True)
    config = model_config(heads=2, kv_heads=1, windows=(5, 0), tied_embeddings=True, **features)
    # Three streams are padded to a graph of four. Padding must leave slot 0's blocks alone.
    sequences = [random_tokens(length, 101, length) for length in (19, 8, 6)]
    runner = open_runner(config, dtype=dtype, max_running=6)

    actual = all_logits(logits_of(runner), sequences, chunks=(1, 1, 1, 2))

    with open_backend("reference", config, RandomTensors()) as reference:
        expected = all_logits(reference, sequences)
    assert row_errors(torch.cat(actual), torch.cat(expected)).max() < TOLERANCE[dtype]


def test_slot_that_changes_hands_reads_its_new_blocks():
    run = logits_of(open_runner(model_config(heads=1, kv_heads=1), dtype="float32"))

    def last_logits(slot, start, tokens, block):
        return run(Step((Span(slot, start, tokens, (block,)),), (len(tokens) - 1,), ()))

    last_logits(1, 0, (5, 6), block=3)
    expected = last_logits(1, 2, (7,), block=3)
    last_logits(0, 0, (8, 9), block=2)

    assert torch.equal(last_logits(0, 2, (7,), block=3), expected)


def test_pool_takes_the_free_memory_up_to_what_the_slots_could_use():
    assert pool_blocks(None, 1000, 10**9, HEADROOM_BYTES + 100_000) == 95
    assert pool_blocks(None, 1000, 40, HEADROOM_BYTES + 100_000) == 40
    assert pool_blocks(7500, 1000, 4, HEADROOM_BYTES + 100_000) == 7


@pytest.mark.parametrize(
    ("asked", "free", "advice"),
    [
        (None, HEADROOM_BYTES, "lower step_tokens or max_running"),
        (100_001, HEADROOM_BYTES + 100_000, r"kv_cache_bytes is 100,001.*\(100,000\)"),
        (999, HEADROOM_BYTES + 100_000, r"one block \(1,000\)"),
    ],
)
def test_pool_that_cannot_be_had_says_what_to_change(asked, free, advice):
    with pytest.raises(LoadError, match=advice):
        pool_blocks(asked, 1000, 10**9, free)


@pytest.mark.parametrize(
    ("allocator", "advice"),
    [
        ("load_weights", "smaller model"),
        ("forward", "lower step_tokens"),
        ("DecodeGraphs", "lower kv_cache_bytes"),
    ],
)
def test_running_out_of_memory_at_start_up_says_what_to_lower(monkeypatch, allocator, advice):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda, allocator, run_out)
    with pytest.raises(LoadError, match=advice):
        open_runner(model_config(heads=1, kv_heads=1, windows=(0,)), dtype="float32", max_running=1)

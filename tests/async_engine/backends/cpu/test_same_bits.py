"""On one instruction set, a token's logits depend on its own sequence and on nothing else."""

import math

import pytest
import torch

from headrace.scheduling.step import Span, Step
from tests.support.devices import (
    RandomTensors,
    all_logits,
    model_config,
    open_backend,
    random_tokens,
)
from tests.support.samplers import RUNNABLE_SETS

CONFIG = model_config(
    18, hidden_size=37, intermediate_size=51, heads=6, windows=(0, 40), qk_norm=True, qkv_bias=True
)
# Past the second place at which the softmax is rescaled.
TOKENS = random_tokens(530, CONFIG.vocab_size)

pytestmark = pytest.mark.parametrize("instruction_set", RUNNABLE_SETS)


def backend(instruction_set, threads=1, source=None):
    return open_backend(instruction_set, CONFIG, source or RandomTensors(), threads=threads)


@pytest.fixture
def alone(instruction_set):
    with backend(instruction_set) as run:
        return all_logits(run, [TOKENS])[0]


@pytest.mark.parametrize("chunks", [(1, 1, 1, 2, 9), (16,), range(1, 40), (255, 257)], ids=str)
def test_any_chunking(instruction_set, alone, chunks):
    with backend(instruction_set) as run:
        assert torch.equal(all_logits(run, [TOKENS], chunks, seed=1)[0], alone)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_crowd_and_thread_count(instruction_set, alone, threads):
    crowd = [random_tokens(length, CONFIG.vocab_size, seed=length) for length in (3, 70, 200, 31)]
    with backend(instruction_set, threads) as run:
        logits = all_logits(run, [*crowd[:2], TOKENS, *crowd[2:]], (1, 5, 90), seed=threads)
    assert torch.equal(logits[2], alone)


@pytest.mark.parametrize("wanted", [(), (0,), (39,), (1, 2, 17, 39)], ids=str)
def test_any_choice_of_logit_rows(instruction_set, alone, wanted):
    with backend(instruction_set) as run:
        first = run(Step((Span(0, 0, TOKENS[:40], (2, 0, 1)),), wanted, rows=()))
        second = run(Step((Span(0, 40, TOKENS[40:41], (2, 0, 1)),), (0,), rows=()))
    assert torch.equal(torch.cat((first, second)), alone[[*wanted, 40]])


def test_prefix_blocks_written_by_another_sequence(instruction_set, alone):
    with backend(instruction_set) as run:
        run(Step((Span(0, 0, (*TOKENS[:32], 5, 6, 7), (4, 1, 3)),), (), rows=()))
        reused = run(Step((Span(1, 32, TOKENS[32:40], (4, 1, 0)),), tuple(range(8)), rows=()))
    assert torch.equal(reused, alone[32:40])


def test_nan_from_a_neighbour_or_a_blocks_last_owner(instruction_set, alone):
    tokens = TOKENS[:37]
    poison = min(set(range(CONFIG.vocab_size)) - set(tokens))

    class Poisoned(RandomTensors):
        def read(self, name, *shape):
            tensor = super().read(name, *shape)
            if "embed_tokens" in name:
                tensor[poison] = math.nan
            return tensor

    with backend(instruction_set, source=Poisoned()) as run:
        assert all_logits(run, [(poison,) * 96])[0].isnan().all()
        broken, healthy = all_logits(run, [(poison,) * 40, tokens], chunks=(1, 6))
    assert broken.isnan().all()
    assert torch.equal(healthy, alone[:37])

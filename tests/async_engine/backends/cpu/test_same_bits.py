"""On one instruction set, a token's logits depend on its own sequence and on nothing else."""

import math

import pytest
import torch

from headrace.model.families import FAMILIES
from headrace.scheduling.step import Restore, Save, Span, Step
from tests.async_engine.backends.cpu.test_kernels import shaped, with_mixers
from tests.support.devices import (
    RandomTensors,
    all_logits,
    open_backend,
    random_tokens,
)
from tests.support.samplers import RUNNABLE_SETS

ODD = {"hidden_size": 37, "intermediate_size": 51, "heads": 6, "tie_word_embeddings": False}
# Between them they have every op. `make test-families` runs the other families too.
QUICK = {
    "windows": with_mixers(shaped("qwen3", 18, attention_bias=True, **ODD), "window", 0, 40),
    **{
        name: shaped(name, **ODD) for name in ("qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt_oss")
    },
}
# Past the second place at which the softmax is rescaled.
TOKENS = random_tokens(530, 101)

pytestmark = pytest.mark.parametrize("instruction_set", RUNNABLE_SETS)


@pytest.fixture(
    params=[
        *QUICK,
        *(pytest.param(name, marks=pytest.mark.families) for name in FAMILIES if name not in QUICK),
    ]
)
def backend(request, instruction_set):
    model = QUICK.get(request.param) or shaped(request.param, tie_word_embeddings=False)
    return lambda threads=1, source=None: open_backend(
        instruction_set, model, source or RandomTensors(), threads=threads
    )


@pytest.fixture
def alone(backend):
    with backend() as run:
        return all_logits(run, [TOKENS])[0]


@pytest.mark.parametrize("chunks", [(1, 1, 1, 2, 9), (16,), range(1, 40), (255, 257)], ids=str)
def test_any_chunking(backend, alone, chunks):
    with backend() as run:
        assert torch.equal(all_logits(run, [TOKENS], chunks, seed=1)[0], alone)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_crowd_and_thread_count(backend, alone, threads):
    crowd = [random_tokens(length, 101, seed=length) for length in (3, 70, 200, 31)]
    with backend(threads) as run:
        logits = all_logits(run, [*crowd[:2], TOKENS, *crowd[2:]], (1, 5, 90), seed=threads)
    assert torch.equal(logits[2], alone)


@pytest.mark.parametrize("wanted", [(), (0,), (39,), (1, 2, 17, 39)], ids=str)
def test_any_choice_of_logit_rows(backend, alone, wanted):
    with backend() as run:
        first = run(Step.of((Span(0, 0, TOKENS[:40], (2, 0, 1)),), wanted, rows=()))
        second = run(Step.of((Span(0, 40, TOKENS[40:41], (2, 0, 1)),), (0,), rows=()))
    assert torch.equal(torch.cat((first, second)), alone[[*wanted, 40]])


def test_prefix_blocks_and_snapshots_written_by_another_sequence(backend, alone):
    other, saves = Span(2, 0, (9, 9, 9), (5,)), (Save(3 + 15, 1), Save(3 + 31, 0))
    first = Span(0, 0, (*TOKENS[:32], 5, 6, 7), (4, 1, 3))
    later = Span(1, 32, TOKENS[32:40], (4, 1, 0)), Span(2, 16, TOKENS[16:17], (4, 2))
    with backend() as run:
        run(Step.of((other, first), (), rows=(), saves=saves))
        reused = run(
            Step.of(later, tuple(range(9)), rows=(), restores=(Restore(1, 0), Restore(2, 1)))
        )
    assert torch.equal(reused, alone[[*range(32, 40), 16]])


def test_nan_from_a_neighbour_or_the_last_owner_of_a_block_or_a_slot(backend, alone):
    tokens = TOKENS[:37]
    poison = min(set(range(101)) - set(tokens))

    class Poisoned(RandomTensors):
        def read(self, name, *shape):
            tensor = super().read(name, *shape)
            if "embed_tokens" in name:
                tensor[poison] = math.nan
            return tensor

    with backend(source=Poisoned()) as run:
        assert torch.cat(all_logits(run, [(poison,) * 48] * 2)).isnan().all()
        broken, healthy = all_logits(run, [(poison,) * 40, tokens], chunks=(1, 6))
    assert broken.isnan().all()
    assert torch.equal(healthy, alone[:37])

"""Each family on the Triton kernels against transformers, in float32."""

import pytest
import torch

from headrace.backends.cuda.runner import CudaRunner
from headrace.model.families import FAMILIES
from headrace.options import EngineOptions
from headrace.scheduling.step import Restore, Save, Span, Step
from tests.support.devices import random_tokens, read_model, row_errors
from tests.support.gpu import open_gpu
from tests.support.models import TINY, random_model

pytestmark = pytest.mark.kernels

STEM = random_tokens(34, TINY["vocab_size"])
# By slot: a sequence's tokens and its blocks. Slots 1 and 2 branch off the stem after full blocks.
SEQUENCES = [
    (STEM, (3, 0, 5)),
    ((*STEM[:16], 7, 8, 9), (3, 1)),
    ((*STEM[:32], 10, 11), (3, 0, 4)),
    ((12, 13, 14), (2,)),
]
# For each step: its spans as (slot, start, end), its restores and its saves.
LONG_PLAN = [
    ([(0, 0, 7), (3, 0, 1)], [], []),
    ([(3, 1, 2), (0, 7, 31)], [], [Save(9, 1)]),
    # A graph of four that only decodes. Its padding names slot 0.
    ([(1, 16, 17), (0, 31, 32), (3, 2, 3)], [Restore(1, 1)], [Save(1, 0)]),
    ([(2, 32, 34), (1, 17, 19), (0, 32, 33)], [Restore(2, 0)], []),
    ([(0, 33, 34)], [], []),
]
# The ops' own tests have restores and saves. This shows that the ops fit together.
SHORT_PLAN = [([(0, 0, 4), (3, 0, 1)], [], []), ([(0, 4, 5)], [], [])]


def check_family(folder, family, plan, step_tokens, **settings):
    model = random_model(family, **settings)
    model.set_attn_implementation("eager")
    model.save_pretrained(folder)
    with torch.no_grad():
        expected = [model(torch.tensor([tokens])).logits[0] for tokens, _ in SEQUENCES]
    options = EngineOptions(dtype="float32", max_running=25, step_tokens=step_tokens)
    runner = CudaRunner(open_gpu(), *read_model(folder), TINY["vocab_size"], options)

    for stretches, restores, saves in plan:
        spans = tuple(
            Span(slot, start, SEQUENCES[slot][0][start:end], SEQUENCES[slot][1])
            for slot, start, end in stretches
        )
        wanted = torch.cat([expected[slot][start:end] for slot, start, end in stretches])
        # Without the first row's logits, the last layer has to drop a row.
        rows = tuple(range(len(wanted) > len(spans), len(wanted)))
        runner.forward(Step.of(spans, rows, (), restores=tuple(restores), saves=tuple(saves)))
        assert row_errors(runner.logits.cpu(), wanted[list(rows)]).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4_text", {"sliding_window": 3}),
        ("qwen3_5_moe_text", {}),
        ("lfm2", {}),
    ],
)
def test_a_few_tokens_of_families_that_use_every_op(tmp_path, family, settings):
    check_family(tmp_path, family, SHORT_PLAN, 6, **settings)


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_family_in_chunks_from_snapshots_and_in_padded_graphs(tmp_path, family):
    check_family(tmp_path, family, LONG_PLAN, 27)

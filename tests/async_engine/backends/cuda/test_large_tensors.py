"""Offsets past 2^31 elements. Only the far end of each tensor is ever touched."""

import mmap

import pytest
import torch

from headrace.backends.torch_memory import Linear
from headrace.model.description import Experts
from tests.support.gpu import ON_CARD
from tests.support.op_bench import OpBench, a_matrix

pytestmark = pytest.mark.kernels


def untouched(*shape):
    if ON_CARD:
        return torch.empty(shape, dtype=torch.float16, device="cuda")
    pages = mmap.mmap(-1, 2 * torch.Size(shape).numel())
    return torch.frombuffer(pages, dtype=torch.float16).view(shape)


def test_last_row_of_a_table_of_per_layer_inputs():
    table, bench = a_matrix(262_144, 8960), OpBench("float16", [], [(5, 1)])
    weight, row = untouched(1, table.outputs, table.inputs), bench.random(1, table.inputs)
    weight[0, -1] = row
    bench.resident.weights.matrices[table] = Linear(weight, None)
    bench.resident.last_tokens.fill_(table.outputs - 1)

    assert torch.equal(bench.ops.embed(table, 1.0).cpu(), row)


@pytest.mark.families
def test_last_of_experts_that_hold_more_than_2_to_the_31_weights():
    def experts(count, hidden=2048, width=1056):
        gate_up = a_matrix(width, hidden, gated=True, experts=count)
        return Experts(a_matrix(count, hidden), gate_up, a_matrix(hidden, width, experts=count), 1)

    one, many = experts(1), experts(512)
    bench = OpBench("float16", [one], [(0, 1)])
    for small, large in ((one.gate_up, many.gate_up), (one.down, many.down)):
        weight = untouched(large.experts, large.rows, large.inputs)
        weight[-1] = bench.weights.matrices[small].weight[0]
        bench.resident.weights.matrices[large] = Linear(weight, None)
    x, logits = bench.random(1, 2048), torch.arange(512, dtype=bench.dtype)[None]

    mixed = bench.ops.experts(bench.send(x), bench.send(logits), many)

    bench.check(mixed, bench.reference.experts(x, logits[:, -1:], one))

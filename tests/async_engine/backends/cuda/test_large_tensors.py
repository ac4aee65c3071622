"""Offsets past 2^31 elements. Only the far end of each tensor is ever touched."""

import mmap

import pytest
import torch

from headrace.backends.cuda.packing import Packed, PackedLevel, Placed
from headrace.model.description import Experts
from tests.support.gpu import ON_CARD
from tests.support.op_bench import OpBench, a_matrix
from tests.support.quantized import SCHEMES

pytestmark = pytest.mark.kernels


def at_the_end_of(rows, small):
    """Untouched weights of so many rows, of which the last are those of `small`."""
    if isinstance(small, Packed | PackedLevel):
        return small._make(at_the_end_of(rows, field) for field in small)
    if not isinstance(small, torch.Tensor):
        return small
    if ON_CARD:
        large = small.new_empty(rows, small.shape[1])
    else:
        pages = mmap.mmap(-1, rows * small[0].nbytes)
        large = torch.frombuffer(pages, dtype=small.dtype).view(rows, -1)
    large[-len(small) :] = small
    return large


def enlarge(bench, small, large):
    matrices = bench.resident.weights.matrices
    weight = at_the_end_of(large.experts * large.rows, matrices[small][0].weight)
    matrices[large] = (Placed(large.rows, weight),)


# A word holds four codes of 8 bits, so it takes four times the rows to have as many of them.
@pytest.mark.parametrize(("scheme", "rows"), [(None, 1 << 18), (SCHEMES["q8_0"], 1 << 20)])
def test_last_row_of_a_table_of_per_layer_inputs(scheme, rows):
    small, table = a_matrix(1, 8960), a_matrix(rows, 8960)
    bench = OpBench("float16", [small], [(5, 1)], schemes=[scheme])
    enlarge(bench, small, table)
    bench.resident.last_tokens.fill_(table.outputs - 1)

    bench.check(bench.ops.embed(table, 1.0), bench.weights.matrices[small][0].weight[0])


@pytest.mark.families
@pytest.mark.parametrize(("scheme", "count"), [(None, 512), (SCHEMES["q8_0"], 2048)])
def test_last_of_experts_that_hold_more_than_2_to_the_31_elements(scheme, count):
    def experts(count, hidden=2048, width=1056):
        gate_up = a_matrix(width, hidden, gated=True, experts=count)
        return Experts(a_matrix(count, hidden), gate_up, a_matrix(hidden, width, experts=count), 1)

    one, many = experts(1), experts(count)
    bench = OpBench("float16", [one], [(0, 1)], schemes=[scheme])
    enlarge(bench, one.gate_up, many.gate_up)
    enlarge(bench, one.down, many.down)
    x, logits = bench.random(1, 2048), torch.arange(count, dtype=bench.dtype)[None]

    mixed = bench.ops.experts(bench.send(x), bench.send(logits), many)

    bench.check(mixed, bench.reference.experts(x, logits[:, -1:], one))

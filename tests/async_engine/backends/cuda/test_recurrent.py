"""The convolution and the delta rule against their torch reference, results and states alike."""

import pytest

from headrace.backends.cuda.buckets import Bucket
from headrace.model.description import Convolution, DeltaRule
from headrace.model.stored import Vector
from headrace.scheduling.step import Restore, Save
from tests.support.gpu import DTYPES
from tests.support.op_bench import OpBench, a_matrix, a_norm

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", DTYPES)]

# Each has a sequence that starts, one that is restored and one that goes on, in slots 4, 3 and 2.
DECODE = {
    "stretches": [(0, 1), (16, 1), (15, 1)],
    "restores": (Restore(3, 2),),
    "saves": (Save(2, 0),),
}
PREFILL = {
    "stretches": [(0, 2), (16, 1), (15, 3)],
    "restores": (Restore(3, 2),),
    "saves": (Save(0, 3), Save(3, 0), Save(4, 1)),
}


def a_convolution(taps, channels, bias=False, gated=False):
    return Convolution(Vector((taps, channels)), Vector((channels,)) if bias else None, gated)


def a_delta_rule(key_heads, key_dim, heads, dim):
    channels = 2 * key_heads * key_dim + heads * dim
    matrices = a_matrix(channels + heads * (dim + 2), 1), a_matrix(1, heads * dim)
    sizes, vectors = (key_heads, key_dim, heads, dim), (Vector((heads,)), Vector((heads,)))
    return DeltaRule(*matrices, a_convolution(4, channels), *sizes, *vectors, a_norm(dim))


@pytest.mark.parametrize(
    ("convolution", "step"),
    [
        (a_convolution(4, 70), PREFILL),
        (a_convolution(3, 9, bias=True, gated=True), PREFILL),
        (a_convolution(1, 9), PREFILL),
        (a_convolution(4, 520), DECODE),
        (a_convolution(4, 9), {"stretches": [(15, 35)], "saves": (Save(16, 1), Save(32, 0))}),
    ],
)
def test_convolution(dtype, convolution, step):
    bench = OpBench(dtype, [convolution], **step)
    projected = bench.random(bench.rows, (3 if convolution.gated else 2) * convolution.channels)

    convolved = bench.ops.convolve(bench.send(projected), convolution)

    bench.check(convolved, bench.reference.convolve(projected, convolution))
    bench.check_memory()


@pytest.mark.parametrize("sizes", [(2, 6, 4, 5), (1, 128, 1, 24)], ids=["shared keys", "strips"])
def test_delta_rule(dtype, sizes):
    rule = a_delta_rule(*sizes)
    bench = OpBench(dtype, [rule], **PREFILL)
    convolved = bench.random(bench.rows, rule.convolution.channels)
    projected = bench.random(bench.rows, rule.input.outputs)
    # A query and a key with no length, and steps whose exponential overflows or vanishes.
    convolved[3, : 2 * rule.key_heads * rule.key_dim] = 0
    projected[1, -1], projected[4, -1] = 200, -200

    result = bench.ops.delta_rule(bench.send(convolved), bench.send(projected), rule)

    bench.check(result, bench.reference.delta_rule(convolved, projected, rule))
    bench.check_memory()


@pytest.mark.parametrize(
    ("step", "bucket"),
    [(DECODE, Bucket(4, 4, True)), (PREFILL, Bucket(8, 5, False))],
    ids=["decode", "chunks"],
)
def test_graph_restores_and_saves_and_its_padding_touches_no_state(dtype, step, bucket):
    rule = a_delta_rule(1, 6, 1, 5)
    bench = OpBench(dtype, [rule], **step)
    # Padding names slot 0, which is another sequence's.
    for memory in (bench.memory, bench.resident.memory):
        for states in memory.states.values():
            states[0] = 3
    projected = bench.random(bucket.tokens, rule.input.outputs)
    on_device = bench.send(projected)
    result = on_device.new_empty(bucket.tokens, rule.output.inputs)

    def mix(ops, rows):
        return ops.delta_rule(ops.convolve(rows, rule.convolution), rows, rule)

    bench.in_a_graph(lambda ops: result.copy_(mix(ops, on_device)), bucket)

    bench.check(result[: bench.rows], mix(bench.reference, projected[: bench.rows]))
    bench.check_memory()

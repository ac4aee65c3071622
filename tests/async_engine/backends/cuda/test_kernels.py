"""Each op against its torch reference, on inputs that the reference's own op also gets."""

from dataclasses import replace

import pytest
import torch

from headrace.backends.cuda.batch import pack_batch
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.torch_ops import TorchOps
from headrace.model.description import GELU_TANH, SILU, Activation, Attention, KvCache, Rope
from headrace.model.stored import Vector
from headrace.scheduling.step import Span, Step
from tests.support.gpu import DTYPES
from tests.support.op_bench import LAST_TOKENS, OpBench, a_matrix, a_norm

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", DTYPES)]

# Query heads, KV heads and their size.
HEADS = [(3, 3, 6), (14, 2, 16), (4, 1, 80), (20, 1, 32)]


def a_rope(turned, scale=1.0):
    return Rope(tuple(1e4 ** (-i / turned) for i in range(0, turned, 2)), scale)


def an_attention(heads, kv_heads, dim, **settings):
    stores, gated = settings.get("stores", True), settings.get("gated", False)
    width = (heads + 2 * kv_heads * stores + heads * gated) * dim
    matrices = a_matrix(width, 1), a_matrix(1, heads * dim)
    plain = Attention(*matrices, heads, KvCache(kv_heads, dim), dim**-0.5, a_rope(dim))
    return replace(plain, **settings)


@pytest.mark.parametrize("scale", [1.0, 12.0])
def test_embedding_reads_the_token_that_each_slot_drew_last(dtype, scale):
    table = a_matrix(101, 37)
    bench = OpBench(dtype, [table], [(0, 3), (5, 1)])
    expected = bench.weights.matrices[table][0].weight[0, [0, 1, 11, 10]] * scale
    assert torch.equal(bench.ops.embed(table, scale).cpu(), expected)


def test_rotations_hold_far_into_a_long_context(dtype):
    rope = a_rope(6, scale=1.25)
    bench = OpBench(dtype, [rope], [(0, 1)])
    step = Step.of((Span(0, 131_000, (1, 2, 3), (0,)),), (), ())
    ops = CudaOps(bench.resident, pack_batch(step, (), False, bench.gpu.upload))
    reference = TorchOps(bench.weights, bench.memory, step, LAST_TOKENS)
    bench.check(ops.rotations(rope), reference.rotations(rope))


@pytest.mark.parametrize(("width", "normed"), [(1, True), (37, True), (5000, True), (37, False)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, width, normed, adds):
    norm = a_norm(width) if normed else None
    bench = OpBench(dtype, [norm], [(0, 3)])
    residual = 300 * bench.random(3, width)  # Squares overflow f16.
    residual[1] = 0
    update = bench.random(3, width) if adds else None
    on_device = bench.send(residual)

    result = bench.ops.add_norm(on_device, bench.send(update), norm)

    bench.check(result, bench.reference.add_norm(residual, update, norm))
    assert torch.equal(on_device.cpu(), residual)


@pytest.mark.parametrize("op", ["norm", "scale", "add", "add with a share", "softcap"])
def test_ops_that_work_in_place(dtype, op):
    norm, factor = a_norm(500, epsilon=0.5), Vector((1,))
    bench = OpBench(dtype, [norm, factor], [(0, 2)])
    x, update, share = (bench.random(2, width) for width in (1500, 1500, 1))
    x[0, :2] = torch.tensor([-200, 200])
    arguments = {
        "norm": [norm],
        "scale": [factor],
        "add": [update],
        "add with a share": [update, share],
        "softcap": [3.0],
    }[op]
    on_device, *sent = (bench.send(a) if torch.is_tensor(a) else a for a in (x, *arguments))

    getattr(bench.ops, op.split()[0])(on_device, *sent)

    getattr(bench.reference, op.split()[0])(x, *arguments)
    bench.check(on_device, x)


@pytest.mark.parametrize("width", [1, 1500])
def test_gated_linear(dtype, width):
    matrix = a_matrix(width, 3, gated=True)
    bench = OpBench(dtype, [matrix], [(0, 3)])
    x = 64 * torch.eye(3, dtype=bench.dtype)
    gated = bench.ops.gated_linear(bench.send(x), matrix, SILU)
    bench.check(gated, bench.reference.gated_linear(x, matrix, SILU))


@pytest.mark.parametrize("activation", [GELU_TANH, Activation(1.702, 0.0, 2.0, 1.0)])
def test_gate_takes_one_group_of_values_and_keeps_nan(dtype, activation):
    bench = OpBench(dtype, [], [(0, 3)])
    gates, values = 3 * bench.random(3, 37), 3 * bench.random(3, 4 * 37)
    gates[0, 0] = values[1, 2 * 37] = torch.nan
    gated = bench.ops.gate(bench.send(gates), bench.send(values), 2, activation)
    bench.check(gated, bench.reference.gate(gates, values, 2, activation))


def check_rope(dtype, attention):
    bench = OpBench(dtype, [attention], [(14, 4), (32, 1)])
    projected = bench.random(bench.rows, attention.input.outputs)
    rotations = bench.reference.rotations(attention.rope) if attention.rope else None
    on_device = bench.send(projected)

    bench.ops.rope_and_store(on_device, bench.send(rotations), attention)

    bench.reference.rope_and_store(projected, rotations, attention)
    bench.check(on_device, projected)
    bench.check_memory()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_rope_writes_its_own_places_and_no_other(dtype, heads, kv_heads, dim, normed):
    norms = {"query_norm": a_norm(dim), "key_norm": a_norm(dim)} if normed else {}
    check_rope(dtype, an_attention(heads, kv_heads, dim, **norms))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope": None, "value_norm": a_norm(24, 0.5)},
        {"rope": a_rope(10), "query_norm": a_norm(24, 0.25), "key_norm": a_norm(24, 2.0)},
        {"stores": False, "gated": True},
        {"query_growth": 0.5, "growth_period": 16, "gated": True},
    ],
    ids="+".join,
)
def test_rope_follows_the_layers_description(dtype, settings):
    check_rope(dtype, an_attention(4, 2, 24, **settings))


def check_attention(dtype, attention, stretches, processors=2, sharpness=1):
    storing = an_attention(attention.heads, attention.cache.heads, attention.cache.head_dim)
    storing = replace(storing, cache=attention.cache)
    bench = OpBench(dtype, [storing, attention], stretches, processors)
    stored = bench.random(bench.rows, storing.input.outputs)
    bench.reference.rope_and_store(stored, bench.reference.rotations(storing.rope), storing)
    bench.resident.memory.kv[attention.cache].copy_(bench.memory.kv[attention.cache])
    projected = sharpness * bench.random(bench.rows, attention.input.outputs)
    attended = bench.ops.attention(bench.send(projected), attention)
    bench.check(attended, bench.reference.attention(projected, attention))


@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_attention_over_prefill_and_decode_together(dtype, heads, kv_heads, dim, window):
    attention = an_attention(heads, kv_heads, dim, window=window)
    check_attention(dtype, attention, [(0, 1), (70, 19), (128, 1), (0, 2), (63, 1)])


@pytest.mark.parametrize("window", [1, 2])
def test_attention_where_a_tile_of_keys_lies_wholly_outside_a_rows_window(dtype, window):
    check_attention(dtype, an_attention(1, 1, 16, window=window), [(40, 100)])


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("processors", [1, 132])
def test_decode_split_over_a_long_context(dtype, processors, window):
    attention = an_attention(2, 1, 16, window=window)
    check_attention(dtype, attention, [(1000, 1), (3, 1)], processors, sharpness=4)


@pytest.mark.parametrize(
    ("dim", "settings"),
    [
        (16, {"sinks": Vector((4,)), "gated": True}),
        (16, {"softcap": 2.0, "scale": 0.7}),
        (512, {"stores": False, "window": 21}),
    ],
)
def test_attention_follows_the_layers_description_also_in_split_decode(dtype, dim, settings):
    stretches = [(300, 1), (20, 1), (1, 3)]
    check_attention(dtype, an_attention(4, 2, dim, **settings), stretches, processors=1)

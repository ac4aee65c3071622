"""The routed experts against their torch reference."""

import pytest
import torch

from headrace.model.description import GELU_TANH, Activation, Experts
from headrace.model.stored import Vector
from tests.support.gpu import DTYPES
from tests.support.op_bench import OpBench, a_matrix

pytestmark = pytest.mark.kernels
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def some_experts(count, chosen, hidden=20, width=12, bias=False, **settings):
    gate_up = a_matrix(width, hidden, bias, gated=True, experts=count)
    down = a_matrix(hidden, width, bias, experts=count)
    return Experts(a_matrix(count, hidden), gate_up, down, chosen, **settings)


def open_bench(dtype, experts, stretches):
    """With inputs and the router's logits."""
    bench = OpBench(dtype, [experts], stretches)
    widths = experts.router.inputs, experts.router.outputs
    return bench, *(bench.random(bench.rows, width) for width in widths)


def check(bench, x, logits, experts):
    mixed = bench.ops.experts(bench.send(x), bench.send(logits), experts)
    bench.check(mixed, bench.reference.experts(x, logits, experts))


@in_each_dtype
@pytest.mark.parametrize(
    "experts",
    [
        some_experts(3, 2, hidden=150, width=140, activation=GELU_TANH, scales=Vector((3,))),
        some_experts(5, 3, bias=True, activation=Activation(1.702, 0.0, 1.0, 1.0)),
        some_experts(6, 2, weights_sum_to_one=False),
        some_experts(1, 1),
    ],
    ids=["several strips", "biases and a limit", "softmax over all", "one"],
)
def test_experts_follow_their_description(dtype, experts):
    check(*open_bench(dtype, experts, [(0, 3)]), experts)


@pytest.mark.parametrize(("count", "rows"), [(3, 19), (3, 67)], ids=["short tiles", "tall tiles"])
def test_routing_that_fills_every_tile_of_the_grid(count, rows):
    experts = some_experts(count, 1)
    bench, x, logits = open_bench("float32", experts, [(0, rows)])
    # Each expert's last tile holds a single pick.
    logits[:, 1] = 10
    logits[5, 0] = logits[0, 2] = 20
    check(bench, x, logits, experts)


@pytest.mark.families
@in_each_dtype
def test_512_experts_and_more_picks_than_one_pass_of_grouping_takes(dtype):
    experts = some_experts(512, 10)
    check(*open_bench(dtype, experts, [(0, 110)]), experts)


def test_of_equal_logits_the_earlier_experts_win():
    experts = some_experts(5, 2)
    bench, x, _ = open_bench("float32", experts, [(0, 2)])
    check(bench, x, torch.tensor([[0.0, 1, 1, 1, 1], [0, 0, 0, 0, 2]]), experts)


def test_rows_that_are_not_finite_spoil_only_themselves(monkeypatch):
    # In memory full of NaN, a pick that was never made would look like a spoiled one.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    experts = some_experts(5, 2)
    bench, x, logits = open_bench("float32", experts, [(0, 7)])
    clean = bench.ops.experts(bench.send(x), bench.send(logits), experts)
    x[0], logits[1], logits[2, 4] = torch.nan, torch.nan, torch.nan
    logits[3], logits[4] = -torch.inf, torch.inf

    mixed = bench.ops.experts(bench.send(x), bench.send(logits), experts)

    assert mixed[:5].isnan().all()
    bench.check(mixed[5:], clean[5:].cpu())


def test_padding_in_a_graph_picks_no_expert():
    experts = some_experts(5, 2)
    bench, x, logits = open_bench("float32", experts, [(0, 1), (3, 1), (9, 1)])
    padded = [bench.send(torch.cat((rows, rows[:1] * torch.nan))) for rows in (x, logits)]
    mixed = torch.empty_like(padded[0])

    bench.in_a_graph(lambda ops: mixed.copy_(ops.experts(*padded, experts)))

    bench.check(mixed[:3], bench.reference.experts(x, logits, experts))
    assert not mixed[3].any()

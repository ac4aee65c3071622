"""Decode steps of single ops with random weights, for the ops that a dense Llama lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from headrace.backends.cuda.batch import Batch, pack_batch
from headrace.backends.cuda.experts import mix_experts
from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.packing import Placed
from headrace.backends.cuda.recurrent import read_by_delta_rule
from headrace.backends.torch_memory import Memory
from headrace.model.description import Convolution, DeltaRule, Experts, Norm
from headrace.model.stored import Matrix, Vector
from headrace.model.weights import Weights
from headrace.scheduling.step import Span, Step


@dataclass(frozen=True, slots=True)
class LayerSizes:
    rows: int = 64
    experts: tuple[int, int, int, int] = (128, 8, 2048, 768)
    """How many, how many a row picks, and their outer and inner widths: Qwen3 30B's."""
    delta_rule: tuple[int, int, int] = (16, 48, 128)
    """Key heads, value heads and their size: Qwen 3.5 27B's."""


class Work(NamedTuple):
    launch: Callable[[], object]
    bytes_moved: int
    """At least, which bounds its speed."""


def experts_work(gpu: Gpu, sizes: LayerSizes) -> Work:
    count, chosen, hidden, width = sizes.experts
    random = partial(torch.randn, dtype=torch.float16, device=gpu.device)
    gate_up = Matrix(width, hidden, (), gated=True, experts=count)
    down = Matrix(hidden, width, (), experts=count)
    experts = Experts(Matrix(count, hidden, ()), gate_up, down, chosen)
    matrices: dict[Matrix, tuple[Placed, ...]] = {
        m: (Placed(m.rows, random(count * m.rows, m.inputs) * m.inputs**-0.5),)
        for m in (gate_up, down)
    }
    x, logits = random(sizes.rows, hidden), random(sizes.rows, count)
    picked = len(set(logits.topk(chosen).indices.flatten().tolist()))
    tokens = _decode_batch(gpu, sizes.rows).tokens
    return Work(
        partial(mix_experts, tokens, x, logits, experts, Weights(matrices, {})),
        picked * (gate_up.size + down.size) // count * x.itemsize,
    )


def delta_rule_work(gpu: Gpu, sizes: LayerSizes) -> Work:
    key_heads, heads, dim = sizes.delta_rule
    random = partial(torch.randn, device=gpu.device)
    channels, unused, per_head = (2 * key_heads + heads) * dim, Matrix(1, 1, ()), Vector((heads,))
    convolution, norm = Convolution(Vector((4, channels))), Norm(Vector((dim,)), 0.0)
    rule = DeltaRule(
        unused, unused, convolution, key_heads, dim, heads, dim, per_head, per_head, norm
    )
    states = random(sizes.rows, *rule.state_shape)
    convolved = random(sizes.rows, channels).half()
    projected = random(sizes.rows, channels + heads * (dim + 2)).half()
    vectors = {per_head: random(heads)}
    batch, memory = _decode_batch(gpu, sizes.rows), Memory({}, {rule: states}, sizes.rows)
    return Work(
        partial(read_by_delta_rule, batch, memory, convolved, projected, rule, vectors),
        2 * states.nbytes,
    )


def _decode_batch(gpu: Gpu, rows: int) -> Batch:
    step = Step.of(tuple(Span(slot, 1, (0,), ()) for slot in range(rows)), (), ())
    return pack_batch(step, (), True, gpu.upload)

"""Every instruction set that this CPU runs, against the torch reference."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from headrace.backends import reference
from headrace.backends.torch_ops import TorchOps
from tests.support.devices import (
    RandomTensors,
    all_logits,
    described,
    open_backend,
    random_tokens,
    row_errors,
)
from tests.support.models import tiny_settings
from tests.support.samplers import RUNNABLE_SETS


def shaped(family, head_dim=16, heads=4, kv_heads=2, **settings):
    sizes = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 72, "head_dim": head_dim}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return described(family, **sizes | heads | settings)


def with_mixers(model, field, *values):
    layers = zip(model.layers, values, strict=True)
    changed = (replace(at, mixer=replace(at.mixer, **{field: value})) for at, value in layers)
    return replace(model, layers=tuple(changed))


def routed(family, *sizes, **settings):
    """With one layer, a token that gets other experts changes no row but its own."""
    kinds = {"layer_types": ["full_attention"]} if "layer_types" in tiny_settings(family) else {}
    return shaped(family, *sizes, num_hidden_layers=1, **kinds, **settings)


def two_layers(first):
    return {"num_hidden_layers": 2, "layer_types": [first, "full_attention"]}


SHARING = {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 13, "enable_moe_block": False}
ODD = {"hidden_size": 33, "intermediate_size": 47, "vocab_size": 17}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
SHAPES = {
    "smallest": shaped("llama", 2, 1, 1, hidden_size=7, intermediate_size=1),
    "odd widths": shaped("llama", 6, 3, 1, attention_bias=True, mlp_bias=True, **ODD),
    "odd widths, head norms": shaped("qwen3", 6, 3, 1, attention_bias=True, **ODD),
    "whole bands": shaped(
        "llama", 64, hidden_size=64, intermediate_size=96, vocab_size=128, tie_word_embeddings=True
    ),
    "heads of five panels": shaped("qwen3", 80, 2, 2, rope_scaling=YARN),
    "groups of seven": shaped("mistral", 34, 14, 2, num_hidden_layers=1),
    "windows": with_mixers(shaped("llama", num_hidden_layers=4), "window", 1, 17, 0, 260),
    # Rows this long do not all fit the level 2 cache, so a product takes them in several blocks.
    "wide": shaped("llama", intermediate_size=2051, num_hidden_layers=1),
    "wide experts": routed("mixtral", intermediate_size=1501),
    # Ops of one kind and width take turns with a buffer.
    "equal widths": shaped("llama", 6, intermediate_size=48, vocab_size=48),
    "equal widths, shared expert": routed(
        "qwen3_5_moe_text", moe_intermediate_size=48, shared_expert_intermediate_size=48
    ),
    "odd delta rule": shaped(
        "qwen3_5_text",
        linear_key_head_dim=19,
        linear_value_head_dim=37,
        linear_num_value_heads=14,
        **two_layers("linear_attention"),
        rms_norm_eps=1e-3,  # A head that reads next to nothing would have its noise normed up.
        attention_bias=True,
        **ODD,
    ),
    "odd convolution": shaped("lfm2", conv_L_cache=2, **ODD),
    "odd experts with biases, sinks": routed("gpt_oss", 6, 3, 1, **ODD),
    # Gemma 4 leaves the scale of its scores to its norms' weights, which here are near 1.
    "odd layer inputs, shared KV": with_mixers(
        shaped("gemma4_text", **ODD, **SHARING, **two_layers("full_attention")), "scale", 0.2, 0.2
    ),
    "experts beside a dense part": with_mixers(
        routed("gemma4_text", num_kv_shared_layers=0), "scale", 0.2
    ),
    "softcaps": shaped("gemma2"),
    "growing queries": shaped("ministral3"),
    "no rope": shaped("smollm3"),
    "experts' shares of all": routed("qwen3_moe", norm_topk_prob=False),
    "multipliers": routed("granitemoe"),
}
LENGTHS = (290, 1, 16, 33)


def rounded(values):
    return values.bfloat16().float()


class RoundingOps(TorchOps):
    """float32, but rounded to bfloat16 where the kernels round, so that a fault cannot hide."""

    def __init__(self, *args, bf16_products):
        super().__init__(*args)
        self._bf16_products = bf16_products

    def linear(self, x, matrix, expert=0):
        return super().linear(rounded(x) if self._bf16_products else x, matrix, expert)

    def experts(self, x, router_logits, experts):
        """A row that is near a tie becomes NaN, since a rounding could choose either expert."""
        last, next_best = router_logits.topk(experts.chosen + 1).values[:, -2:].T
        result = super().experts(x, router_logits, experts)
        return result.masked_fill(
            (last - next_best < 0.03 * router_logits.std(dim=1))[:, None], torch.nan
        )

    def attention(self, projected, attention):
        kv, width = self._memory.kv[attention.cache], attention.output.inputs
        for places in self._places:
            kv[:, places] = rounded(kv[:, places])
        if self._bf16_products:
            projected[:, :width] = rounded(projected[:, :width])
        return super().attention(projected, attention)

    def _softmax(self, scores, attention):
        weights = super()._softmax(scores, attention)
        if not self._bf16_products:
            return weights
        # A weight is rounded relative to the peak so far, which moves on every 256 keys.
        peaks = torch.cat([s.amax(-1, True).expand_as(s) for s in scores.split(256, -1)], -1)
        relative = (scores - peaks.cummax(-1).values).exp()
        return weights * (rounded(relative) / relative).nan_to_num(0)


def clear_errors(actual, expected):
    """The errors of the rows whose experts are beyond doubt."""
    clear = ~expected.isnan().all(dim=1)
    assert clear.float().mean() > 0.8
    return row_errors(actual[clear], expected[clear])


def logits_on(kind, shape):
    config = SHAPES[shape]
    sequences = [random_tokens(length, config.vocab_size, seed=length) for length in LENGTHS]
    with open_backend(kind, config, RandomTensors(), threads=2) as run:
        return torch.cat(all_logits(run, sequences, chunks=(3, 50, 200)))


@functools.cache
def expected_logits(shape, bf16_products):
    ops = functools.partial(RoundingOps, bf16_products=bf16_products)
    with mock.patch.object(reference, "TorchOps", ops):
        return logits_on("reference", shape)


@pytest.mark.parametrize("instruction_set", RUNNABLE_SETS)
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_the_reference(shape, instruction_set):
    bf16_products = "bf16" in instruction_set
    errors = clear_errors(logits_on(instruction_set, shape), expected_logits(shape, bf16_products))
    # The order of a sum can tip a rounding to bf16, by 0.4%. Once that is in the cache, the rest of
    # the sequence carries it. The rows before it agree as float32 does.
    assert errors.quantile(0.1) < 1e-5
    assert errors.max() < (0.02 if bf16_products else 0.002)


@pytest.mark.skipif("avx512-bf16" not in RUNNABLE_SETS, reason="needs AVX512-BF16")
@pytest.mark.parametrize("shape", SHAPES)
def test_emulation_computes_what_the_real_instructions_do(shape):
    assert torch.equal(logits_on("avx512-bf16", shape), logits_on("avx512-bf16-emulated", shape))

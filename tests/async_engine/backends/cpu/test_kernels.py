"""Every instruction set that this CPU runs, against the torch reference."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional

from headrace.backends import reference
from headrace.backends.torch_ops import TorchOps
from tests.support.devices import (
    RandomTensors,
    all_logits,
    model_config,
    open_backend,
    random_tokens,
    row_errors,
)
from tests.support.samplers import RUNNABLE_SETS

EVERY_FEATURE = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), True)
SHAPES = {
    "smallest": model_config(2, hidden_size=7, intermediate_size=1, heads=1, kv_heads=1),
    "odd widths": model_config(
        6, hidden_size=33, intermediate_size=47, heads=3, kv_heads=1, vocab_size=17, **EVERY_FEATURE
    ),
    "whole bands": model_config(
        64, hidden_size=64, intermediate_size=96, vocab_size=128, tied_embeddings=True
    ),
    "heads of five panels": model_config(80, heads=2, kv_heads=2, rope_scale=1.2, qk_norm=True),
    "groups of seven": model_config(34, heads=14, kv_heads=2, windows=(0,)),
    "windows": model_config(windows=(1, 17, 0, 260)),
    # Rows this long do not all fit the level 2 cache, so a product takes them in several blocks.
    "wide": model_config(intermediate_size=2051, windows=(0,)),
    # Ops of one kind and width share their output buffer.
    "equal widths": model_config(6, intermediate_size=48, vocab_size=48),
}
LENGTHS = (290, 1, 16, 33)


def rounded(values):
    return values.bfloat16().float()


class RoundingOps(TorchOps):
    """float32, but rounded to bfloat16 where the kernels round, so that a fault cannot hide."""

    def __init__(self, *args, bf16_products):
        super().__init__(*args)
        self._bf16_products = bf16_products

    def linear(self, x, matrix):
        return super().linear(rounded(x) if self._bf16_products else x, matrix)

    def attention(self, qkv, layer):
        for places in self._places:
            self._kv[layer, :, places] = rounded(self._kv[layer, :, places])
        if not self._bf16_products:
            return super().attention(qkv, layer)
        with mock.patch.object(functional, "scaled_dot_product_attention", rounding_attention):
            return super().attention(rounded(qkv), layer)


def rounding_attention(queries, keys, values, attn_mask, enable_gqa):
    group = queries.shape[1] // keys.shape[1]
    scores = queries @ keys.repeat_interleave(group, 1).mT * queries.shape[-1] ** -0.5
    scores = scores.masked_fill(~attn_mask, -1e30)
    # A weight is rounded relative to the peak so far, which moves on every 256 keys.
    peaks = torch.cat([s.amax(-1, True).expand_as(s) for s in scores.split(256, -1)], -1)
    peaks = peaks.cummax(-1).values
    weights = rounded((scores - peaks).exp()) * (peaks - scores.logsumexp(-1, True)).exp()
    return weights @ values.repeat_interleave(group, 1)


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
    errors = row_errors(logits_on(instruction_set, shape), expected_logits(shape, bf16_products))
    # The order of a sum can tip a rounding to bf16, by 0.4%. Once that is in the cache, the rest of
    # the sequence carries it. The rows before it agree as float32 does.
    assert errors.quantile(0.1) < 1e-5
    assert errors.max() < (0.02 if bf16_products else 0.002)


@pytest.mark.skipif("avx512-bf16" not in RUNNABLE_SETS, reason="needs AVX512-BF16")
@pytest.mark.parametrize("shape", SHAPES)
def test_emulation_computes_what_the_real_instructions_do(shape):
    real, emulated = logits_on("avx512-bf16", shape), logits_on("avx512-bf16-emulated", shape)
    # Only fused multiply-adds differ, and rounding to bf16 hides that in most rows.
    assert (real == emulated).all(dim=1).float().mean() > 0.5

"""int8 weights on every instruction set, against the reference on the same rounded weights."""

import functools
import math
import re
from unittest import mock

import pytest
import torch

from headrace import AsyncEngine, LoadError
from headrace.backends import reference
from headrace.load_tests.perplexity import TEXT, compare
from tests.async_engine.backends.cpu.test_kernels import SHAPES, RoundingOps, clear_errors, shaped
from tests.support import SMOLLM
from tests.support.devices import (
    RandomTensors,
    all_logits,
    open_backend,
    random_tokens,
)
from tests.support.samplers import RUNNABLE_SETS

on_every_set = pytest.mark.parametrize("instruction_set", RUNNABLE_SETS)


class Rounded(RandomTensors):
    def read(self, name, *shape):
        tensor = super().read(name, *shape).float()
        if tensor.ndim == 1 or re.search(r"bias|conv(1d)?\.weight|router|\.gate\.", name):
            return tensor
        is_transposed = name.endswith("_proj")
        steps = tensor.abs().amax(1 if is_transposed else -1, keepdim=True) / 127
        return (tensor / steps).round() * steps


def logits(kind, config, source, sequences, chunks=(3, 50), **options):
    with open_backend(kind, config, source, **options) as run:
        return all_logits(run, sequences, chunks)


def errors(instruction_set, config, source, rounded_source):
    sequences = [random_tokens(length, config.vocab_size, length) for length in (70, 1, 17)]
    ops = functools.partial(RoundingOps, bf16_products="bf16" in instruction_set)
    with mock.patch.object(reference, "TorchOps", ops):
        expected = logits("reference", config, rounded_source, sequences)
    actual = logits(instruction_set, config, source, sequences, quantization="int8")
    return clear_errors(torch.cat(actual), torch.cat(expected))


@on_every_set
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_the_reference(shape, instruction_set):
    # Inputs are rounded to 16 bits, which tips many later roundings to bf16 by 0.4%.
    assert errors(instruction_set, SHAPES[shape], RandomTensors(), Rounded()).max() < 0.02


@on_every_set
def test_long_row_of_equal_extremes_does_not_overflow(instruction_set):
    class Level(RandomTensors):
        def read(self, name, *shape):
            return torch.full(shape, 127 / 2**14 if len(shape) == 2 else 1.0)

    config = shaped("llama", intermediate_size=3000, hidden_size=1024, num_hidden_layers=1)
    assert errors(instruction_set, config, Level(), Level()).max() < 0.01


@on_every_set
@pytest.mark.parametrize("shape", ["windows", "odd experts with biases, sinks"])
def test_same_bits_in_any_crowd_even_beside_nan(instruction_set, shape):
    class Poisoned(RandomTensors):
        def read(self, name, *shape):
            tensor = super().read(name, *shape)
            if "embed_tokens" in name:
                tensor[16] = math.nan
            return tensor

    run = functools.partial(logits, instruction_set, SHAPES[shape], Poisoned())
    tokens = random_tokens(90, 16)
    [alone] = run([tokens], (1000,), quantization="int8", threads=1)
    broken, crowded = run([(16,) * 40, tokens], (1, 2, 9), quantization="int8", threads=3)
    assert torch.equal(crowded, alone)
    assert broken.isnan().all()


@pytest.mark.anyio
async def test_perplexity_of_a_real_model_stays_within_one_percent():
    exact, rounded = await compare(SMOLLM, TEXT.read_text()[:4000])
    assert 5 < exact < 40
    assert 0 < abs(rounded / exact - 1) < 0.01


@pytest.mark.anyio
async def test_other_devices_refuse_it(tiny_llama):
    with pytest.raises(LoadError, match="quantization needs device cpu"):
        await AsyncEngine(tiny_llama, device="reference", quantization="int8").__aenter__()

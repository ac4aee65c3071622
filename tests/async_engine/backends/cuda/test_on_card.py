"""What only a GPU can show. Without one this file is not collected."""

import asyncio
import contextlib
import dataclasses

import pytest
import torch

from headrace import AsyncEngine, SamplingParams
from headrace.backends.cuda.runner import CudaRunner
from headrace.load_tests.gpu.serving import SHAPES
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.options import EngineOptions
from tests.support.devices import all_logits, open_backend, random_tokens, row_errors
from tests.support.gpu import open_gpu

pytestmark = [pytest.mark.kernels, pytest.mark.anyio]


@contextlib.contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("shape", ["0.5b", "8b"])
async def test_no_step_synchronises(shape):
    params = SamplingParams(
        max_tokens=40, top_k=50, top_p=0.9, presence_penalty=0.5, logprobs=3, prompt_logprobs=0
    )
    async with AsyncEngine(SHAPES / shape, load_format="dummy", device="cuda") as engine:
        with synchronising_raises():
            prompts = [random_tokens(1 + 9 * index, 1000, index) for index in range(37)]
            results = await asyncio.gather(*(engine.generate(p, params) for p in prompts))
            with pytest.raises(RuntimeError, match="synchroniz"):
                torch.ones(1, device="cuda").item()
    assert [len(result.token_ids) for result in results] == [40] * 37


@pytest.mark.parametrize("shape", ["0.5b", "8b"])
def test_two_layers_of_a_real_shape_match_the_reference(shape):
    config = dataclasses.replace(read_config(SHAPES / shape), windows=(0, 0))
    options = EngineOptions(kv_cache_bytes=32 << 20)
    runner = CudaRunner(open_gpu(), config, RandomWeights(), config.vocab_size, options)
    sequences = [random_tokens(length, 1000, length) for length in (300, 90, 7)]

    def run(step):
        runner.forward(step)
        return runner.logits.float().cpu()

    actual = all_logits(run, sequences, chunks=(1, 1, 1, 1, 70))

    with open_backend("reference", config, RandomWeights()) as reference:
        expected = all_logits(reference, sequences)
    assert row_errors(torch.cat(actual), torch.cat(expected)).max() < 6e-2


async def test_closing_gives_the_memory_back():
    before = torch.cuda.mem_get_info()[0]
    async with AsyncEngine(SHAPES / "0.5b", load_format="dummy", kv_cache_bytes=8 << 30):
        during = torch.cuda.mem_get_info()[0]
    assert torch.cuda.mem_get_info()[0] - during > 8 << 30
    assert torch.cuda.mem_get_info()[0] > before - (1 << 30)

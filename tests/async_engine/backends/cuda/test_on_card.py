"""What only a GPU can show. Without one this file is not collected."""

import asyncio
import contextlib
from functools import partial

import pytest
import torch

from headrace import AsyncEngine, SamplingParams
from headrace.backends.cuda.graphs import StepGraphs
from headrace.backends.cuda.runner import CudaRunner
from headrace.backends.cuda.start_up import HEADROOM_BYTES
from headrace.load_tests.gpu.serving import SHAPES
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.options import EngineOptions
from headrace.scheduling.step import Span, Step
from tests.support.devices import all_logits, open_backend, random_tokens, row_errors
from tests.support.gpu import open_gpu
from tests.support.quantized import SCHEMES, QuantizedTensors
from tests.support.real_shapes import FAMILY_SHAPES, real_shape, save_real_shape

pytestmark = [pytest.mark.kernels, pytest.mark.anyio]

EXPERT_SHAPES = "gemma-4-26b", "gpt-oss-20b", "qwen-3.5-512-experts"


@contextlib.contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("shape", "quantization"),
    [
        *((shape, None) for shape in ("0.5b", "8b", *FAMILY_SHAPES)),
        ("0.5b", "int8"),
        ("gpt-oss-20b", "int8"),
    ],
)
async def test_no_step_synchronises(tmp_path, shape, quantization):
    folder = save_real_shape(tmp_path, shape) if shape in FAMILY_SHAPES else SHAPES / shape
    plain = {"max_tokens": 40, "top_k": 50, "top_p": 0.9, "presence_penalty": 0.5}
    # The first are drawn inside the graphs, and the second after them.
    kinds = SamplingParams(**plain), SamplingParams(**plain, logprobs=3, prompt_logprobs=0)
    async with AsyncEngine(
        folder, load_format="dummy", device="cuda", quantization=quantization
    ) as engine:
        with synchronising_raises():
            results = []
            for params in kinds:
                prompts = [random_tokens(1 + 9 * n, 1000, len(results) + n) for n in range(37)]
                results += await asyncio.gather(*(engine.generate(p, params) for p in prompts))
            with pytest.raises(RuntimeError, match="synchroniz"):
                torch.ones(1, device="cuda").item()
    assert [len(result.token_ids) for result in results] == [40] * 74


@pytest.mark.parametrize(
    ("shape", "open_source"),
    [
        *((shape, RandomWeights) for shape in ("0.5b", "8b", *FAMILY_SHAPES)),
        ("0.5b", partial(QuantizedTensors, *SCHEMES.values(), reordered=True)),
        ("8b", partial(QuantizedTensors, SCHEMES["q4_k"], SCHEMES["q6_k"])),
    ],
)
def test_a_few_layers_of_a_real_shape_match_the_reference(shape, open_source):
    # With random weights, rounding flips near ties between experts, and between keys in Gemma 4's
    # unscaled attention. Such rows are far off in torch's own half types too.
    has_ties = shape in (*EXPERT_SHAPES, "gemma-4-e2b")
    model = real_shape(shape)
    options = EngineOptions(kv_cache_bytes=32 << 20, dtype="float16" if has_ties else "bfloat16")
    runner = CudaRunner(open_gpu(), model, open_source(), model.vocab_size, options)
    sequences = [random_tokens(length, 1000, length) for length in (300, 90, 7)]

    def run(step):
        runner.forward(step)
        return runner.logits.float().cpu()

    actual = all_logits(run, sequences, chunks=(1, 1, 1, 1, 70))

    with open_backend("reference", model, open_source(), max_running=3) as reference:
        expected = all_logits(reference, sequences)
    errors = row_errors(torch.cat(actual), torch.cat(expected))
    assert (errors.median() if has_ties else errors.max()) < 6e-2


@pytest.mark.parametrize("shape", EXPERT_SHAPES)
def test_graph_gives_the_same_bits_whatever_routing_and_states_came_before(shape):
    model, options = real_shape(shape), EngineOptions(kv_cache_bytes=256 << 20)
    runner = CudaRunner(open_gpu(), model, RandomWeights(), model.vocab_size, options)

    def decode(seed):
        for position in range(3):
            tokens = enumerate(random_tokens(37, 1000, seed + position))
            spans = tuple(Span(slot, position, (token,), (slot,)) for slot, token in tokens)
            runner.forward(Step.of(spans, tuple(range(37)), ()))
        return runner.logits.clone()

    first, other, again = decode(0), decode(10), decode(0)

    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_graphs_take_little_more_memory_than_was_set_aside_for_them(monkeypatch):
    gpu, model, promised = open_gpu(), read_config(SHAPES / "0.5b"), []
    claim = StepGraphs.claim_memory

    def noting(graphs):
        to_come = claim(graphs)
        promised.append(gpu.free_bytes() - to_come)
        return to_come

    monkeypatch.setattr(StepGraphs, "claim_memory", noting)
    options = EngineOptions(kv_cache_bytes=32 << 20)
    runner = CudaRunner(gpu, model, RandomWeights(), model.vocab_size, options)

    assert runner.capacity.blocks > 1
    assert gpu.free_bytes() > promised[0] - HEADROOM_BYTES // 2


async def test_closing_gives_the_memory_back():
    before = torch.cuda.mem_get_info()[0]
    async with AsyncEngine(SHAPES / "0.5b", load_format="dummy", kv_cache_bytes=8 << 30):
        during = torch.cuda.mem_get_info()[0]
    assert torch.cuda.mem_get_info()[0] - during > 8 << 30
    assert torch.cuda.mem_get_info()[0] > before - (1 << 30)

"""The whole engine on the Triton kernels."""

import asyncio
import re

import pytest

from headrace import AsyncEngine, LoadError, SamplingParams
from headrace.backends.cpu.library import is_built
from headrace.backends.cuda import gpu
from tests.support.models import random_model, save_model

pytestmark = [pytest.mark.kernels, pytest.mark.anyio]
with_cpu_kernels = pytest.mark.skipif(not is_built(), reason="`make test-gpu` builds none")

SHARED = list(range(10, 27))
REQUESTS = [
    (SHARED, SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=1)),
    ([5, 6], SamplingParams(seed=1, top_k=20, top_p=0.8, frequency_penalty=1.0, max_tokens=6)),
    ([9], SamplingParams(seed=2, n=2, min_p=0.05, logit_bias={30: 3.0}, max_tokens=4)),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    small = random_model("qwen3", num_attention_heads=2, num_key_value_heads=1)
    return save_model(tmp_path_factory.mktemp("qwen3"), small)


async def generate_all(model, **options):
    limits = {"dtype": "float32", "max_running": 4, "step_tokens": 8}
    async with AsyncEngine(model, **limits, **options) as engine:
        results = await asyncio.gather(*(engine.generate(*request) for request in REQUESTS))
        from_cache = await engine.generate([*SHARED, 3], SamplingParams(seed=3, max_tokens=2))
        assert from_cache.usage.cached_tokens == 16
        return engine.device, [*results, from_cache]


@pytest.mark.parametrize("overlap", [True, False])
async def test_engine_picks_cuda_and_matches_the_reference(model, overlap):
    device, actual = await generate_all(model, overlap=overlap)
    _, expected = await generate_all(model, device="reference")

    assert device.startswith("cuda (")
    for got, wanted in zip(actual, expected, strict=True):
        assert [c.token_ids for c in got.choices] == [c.token_ids for c in wanted.choices]
        assert got.text == wanted.text
    got, wanted = ([*r.prompt_logprobs[1:], *r.logprobs] for r in (actual[0], expected[0]))
    assert [p.logprob for p in got] == pytest.approx([p.logprob for p in wanted], abs=1e-3)
    assert [p.top[0].token_id for p in got] == [p.top[0].token_id for p in wanted]


@pytest.mark.families
async def test_drafts_are_checked_in_graphs_and_change_no_token(model):
    # With two tokens to choose from, some guesses hold and some do not.
    params = SamplingParams(seed=1, logit_bias={5: 30.0, 6: 30.0}, max_tokens=14)

    async def run(**options):
        limits = {"dtype": "float32", "max_running": 4, "step_tokens": 8}
        async with AsyncEngine(model, **limits, **options) as engine:
            return (await engine.generate([5, 5, 5, 6, 5, 5, 5], params)).token_ids, engine.stats()

    (actual, stats), (expected, _) = await run(speculate=True), await run(device="reference")

    assert actual == expected
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@with_cpu_kernels
async def test_int8_runs_on_the_gpu_only_if_that_is_named(model):
    async def run(**options):
        limits = {"dtype": "float32", "max_running": 1, "step_tokens": 1}
        async with AsyncEngine(model, **limits, **options) as engine:
            result = await engine.generate(
                [5], SamplingParams(temperature=0, max_tokens=1, logprobs=0)
            )
            return engine.device, result.logprobs[0].logprob

    device, rounded = await run(device="cuda", quantization="int8")
    _, exact = await run(device="reference")

    assert re.fullmatch(r"cuda \(.*, int8\)", device)
    assert 1e-4 < abs(rounded - exact) < 0.1
    async with AsyncEngine(model, quantization="int8") as engine:
        assert engine.device.startswith("cpu (")


@with_cpu_kernels
async def test_device_cpu_overrides_the_gpu(model):
    async with AsyncEngine(model, device="cpu") as engine:
        assert engine.device.startswith("cpu (")


async def test_unusable_gpu_is_refused_if_named_and_passed_over_if_not(model, monkeypatch):
    monkeypatch.setattr(gpu, "obstacle", lambda index: f"number {index} is too old")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    with pytest.raises(LoadError, match="device is cuda:3 but number 3 is too old"):
        await AsyncEngine(model, device="cuda:3").__aenter__()
    async with AsyncEngine(model) as engine:
        assert engine.device.endswith("the GPU is unused because number 0 is too old")


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cpu:0"])
async def test_unknown_device_is_refused_before_anything_loads(device):
    with pytest.raises(LoadError, match="use auto, cuda"):
        AsyncEngine("no such model", device=device)

"""Models that run through transformers' code, on the Triton kernels."""

import asyncio
import re

import pytest
import torch

from headrace import AsyncEngine, LoadError, SamplingParams
from headrace.backends.hf import cuda_cache, cuda_runner
from headrace.backends.hf.cuda_runner import HfCudaRunner
from headrace.model.hf_config import HfConfig
from headrace.options import EngineOptions
from tests.support.devices import all_logits, random_tokens, row_errors
from tests.support.gpu import DTYPES, ON_CARD, open_gpu
from tests.support.hf_families import ALTERNATING, FAMILIES, assert_greedy_as_in_transformers
from tests.support.models import TINY, random_model, save_model

pytestmark = [pytest.mark.kernels, pytest.mark.anyio]

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
# Keys of 24 columns, and values of 10.
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 2,
}
CHUNKED = {"attention_chunk_size": 32, "intermediate_size_mlp": 32, "moe_layers": []}
CASES = {family: (family, settings) for family, settings in FAMILIES.items()} | {
    "sinks": ("gpt_oss", ALTERNATING),
    "narrower values": ("deepseek_v3", LATENT),
    "odd heads": ("gpt2", {"hidden_size": 60, "head_dim": 15}),
    "scale by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


@pytest.fixture
def never_our_decoder(monkeypatch):
    monkeypatch.setattr("headrace.loading.FAMILIES", {})


def saved(folder, family, **settings):
    model = random_model(family, **{"pad_token_id": 0} | settings)
    model.set_attn_implementation("eager")
    return model, save_model(folder, model)


def open_runner(folder, context_length=None, **options):
    options = EngineOptions(**{"dtype": "float32", "max_running": 1, "step_tokens": 1} | options)
    return HfCudaRunner(open_gpu(), HfConfig(folder, context_length), TINY["vocab_size"], options)


async def check_streams(folder, family, settings, prompts, step_tokens):
    """The last prompt begins with a full block of the one before it."""
    model, _ = saved(folder, family, **settings)
    limits = {"dtype": "float32", "max_running": len(prompts), "step_tokens": step_tokens}
    async with AsyncEngine(folder, device="cuda", **limits) as engine:
        assert re.fullmatch(rf"cuda \(.+, transformers' {family}, float32\)", engine.device)
        await assert_greedy_as_in_transformers(engine, model, prompts, engine.tokenizer.size)
        assert engine.stats().computed_tokens <= sum(len(prompt) + 5 for prompt in prompts) - 16


@pytest.mark.usefixtures("never_our_decoder")
async def test_streams_with_a_window_a_cap_and_a_scale_give_the_models_own_output(tmp_path):
    settings = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 23}
    tokens = random_tokens(27, 300)
    await check_streams(tmp_path, "gemma2", settings, [tokens, tokens[:18]], step_tokens=12)


@pytest.mark.families
@pytest.mark.usefixtures("never_our_decoder")
@pytest.mark.parametrize("case", CASES)
async def test_batched_chunked_and_cached_output_is_the_models_own(tmp_path, case):
    tokens = random_tokens(41, 300)
    await check_streams(tmp_path, *CASES[case], [tokens[:1], tokens, tokens[:34]], step_tokens=24)


@pytest.mark.families
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "float32"])
@pytest.mark.parametrize("family", ["gpt_bigcode", "olmo3"])
def test_half_type_is_close_to_float32(tmp_path, monkeypatch, family, dtype):
    # Rounding exceeds this, so the check at load also runs the kernels in float32.
    monkeypatch.setattr("headrace.backends.hf.model._HALF_TOLERANCE", 1e-4)
    model, _ = saved(tmp_path, family, **FAMILIES[family])
    runner = open_runner(tmp_path, dtype=dtype, max_running=3)
    sequences = [random_tokens(length, 300, length) for length in (40, 9)]

    def run(step):
        runner.forward(step)
        assert runner.logits.dtype == getattr(torch, dtype)
        return runner.logits.cpu()

    actual = torch.cat(all_logits(run, sequences, chunks=(1, 1, 17)))

    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in sequences])
    assert row_errors(actual, expected).max() < {"float16": 1e-2, "bfloat16": 6e-2}[dtype]


@pytest.mark.families
async def test_sampled_guessed_and_constrained_tokens_are_those_of_the_cpu(tmp_path):
    saved(tmp_path, "olmo2", **ONE_LAYER)
    requests = [
        ([5, 6, 7] * 4, SamplingParams(temperature=0, logit_bias={5: 9, 6: 9}, max_tokens=12)),
        ([5, 6], SamplingParams(seed=1, n=2, top_p=0.8, frequency_penalty=1.0, max_tokens=4)),
        ([9, 8, 7], SamplingParams(seed=2, regex="[0-9]{3}", prompt_logprobs=1)),
    ]

    async def run(device):
        limits = {"dtype": "float32", "max_running": 4, "step_tokens": 8, "threads": 1}
        async with AsyncEngine(tmp_path, device=device, speculate=True, **limits) as engine:
            results = [await engine.generate(*request) for request in requests]
            assert engine.stats().drafted_tokens
        tokens = [choice.token_ids for result in results for choice in result.choices]
        return tokens, [entry.top[0].token_id for entry in results[-1].prompt_logprobs[1:]]

    assert await run("cuda") == await run("cpu")


@pytest.mark.skipif(not ON_CARD, reason="needs a GPU")
@pytest.mark.parametrize("family", ["gpt2", "olmo3"])
async def test_no_step_synchronises_with_the_default_limits(tmp_path, family):
    saved(tmp_path, family, **FAMILIES[family])
    params = SamplingParams(max_tokens=40, ignore_eos=True, top_p=0.9, logprobs=3)
    prompts = [random_tokens(1 + 9 * index, 300, index) for index in range(37)]
    async with AsyncEngine(tmp_path, device="cuda") as engine:
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = await asyncio.gather(*(engine.generate(prompt, params) for prompt in prompts))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [len(result.token_ids) for result in results] == [40] * 37


async def test_auto_stays_on_the_cpu_and_says_how_to_use_the_gpu(tmp_path):
    saved(tmp_path, "olmo2", **ONE_LAYER)
    async with AsyncEngine(tmp_path, threads=1) as engine:
        assert re.fullmatch(r"cpu \(.*\); to run it on the GPU, set device to cuda", engine.device)
    async with AsyncEngine(tmp_path, device="cpu", threads=1) as engine:
        assert "GPU" not in engine.device


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama4_text", CHUNKED, "neither causal nor a sliding window.* lower context_length"),
        # The last query is the first of a chunk, or sees a whole one.
        ("llama4_text", CHUNKED | {"max_position_embeddings": 33}, "neither causal"),
        ("llama4_text", CHUNKED | {"max_position_embeddings": 128}, "neither causal"),
        ("bert", {}, "neither causal"),
        ("olmo2", ONE_LAYER | {"head_dim": 514}, "514 columns, and on a GPU the limit is 512"),
    ],
)
def test_attention_that_the_kernels_lack_is_refused_by_name(tmp_path, family, settings, reason):
    saved(tmp_path, family, **settings)
    with pytest.raises(LoadError, match=f"'{family}' cannot be served.*{reason}"):
        open_runner(tmp_path)


@pytest.mark.families
@pytest.mark.parametrize("context_length", [4, 32])
def test_chunked_attention_runs_in_a_context_of_one_chunk(tmp_path, context_length):
    saved(tmp_path, "llama4_text", **CHUNKED)
    assert open_runner(tmp_path, context_length).capacity.blocks == -(-context_length // 16)


@pytest.mark.parametrize(
    ("owner", "name", "error", "advice"),
    [
        (cuda_runner, "TritonSampler", torch.OutOfMemoryError(), "slots: lower max_running"),
        (cuda_cache, "allocate_kv", torch.OutOfMemoryError(), "weights: use a smaller model"),
        (
            cuda_cache,
            "rope_and_store",
            RuntimeError("Failed to find C compiler"),
            r"launcher \(Failed",
        ),
    ],
)
async def test_machines_fault_is_not_blamed_on_the_model(
    tmp_path, monkeypatch, owner, name, error, advice
):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, name, fail)
    saved(tmp_path, "olmo2", **ONE_LAYER)
    with pytest.raises(LoadError, match=advice):
        await AsyncEngine(tmp_path, device="cuda", max_running=1).__aenter__()


def test_pool_has_the_size_that_was_asked_for(tmp_path):
    saved(tmp_path, "olmo2", **ONE_LAYER)
    block_bytes = 2 * 16 * TINY["head_dim"] * 4
    assert open_runner(tmp_path, kv_cache_bytes=7 * block_bytes + 1).capacity.blocks == 7

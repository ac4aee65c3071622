"""Models that run through transformers' code, against the same model run by itself."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, Gemma3TextConfig
from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention, Olmo2MLP

from headrace import AsyncEngine, LoadError, SamplingParams
from headrace.backends.hf import cpu_cache
from headrace.backends.hf import model as hf_model
from headrace.backends.hf.cpu_cache import CpuCache
from headrace.backends.hf.model import HfModel
from headrace.model import families
from headrace.model.hf_config import HfConfig
from headrace.scheduling.step import Span, Step
from tests.support.devices import random_tokens
from tests.support.hf_families import EXPERTS, FAMILIES, assert_greedy_as_in_transformers
from tests.support.models import random_model, save_model

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("family", FAMILIES)
async def test_batched_chunked_and_cached_output_is_the_models_own(tmp_path, family):
    model = random_model(family, pad_token_id=0, **FAMILIES[family])
    model.set_attn_implementation("eager")
    long = random_tokens(70, 300)
    async with AsyncEngine(save_model(tmp_path, model), step_tokens=24, dtype="float32") as engine:
        assert f"transformers' {family}" in engine.device
        prompts = [long[:1], long[5:24], long[9:34], long, long[:50]]
        await assert_greedy_as_in_transformers(engine, model, prompts, engine.tokenizer.size)
        assert engine.stats().computed_tokens < sum(map(len, prompts)) + 5 * 5


def test_manual_lists_exactly_the_families_that_have_no_kernels(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/models.md").read_text()
    [row] = [line for line in manual.splitlines() if line.startswith("| transformers |")]
    assert sorted(re.findall("`(.+?)`", row)) == sorted(FAMILIES.keys() - families.FAMILIES.keys())


async def test_setting_that_our_kernels_lack_goes_through_transformers(tmp_path):
    model = random_model("granite", hidden_act="gelu")
    async with AsyncEngine(save_model(tmp_path, model)) as engine:
        assert re.search("transformers' granite.*because .*hidden_act is 'gelu'", engine.device)
        await assert_greedy_as_in_transformers(engine, model, [[5, 6, 7]], engine.tokenizer.size)


async def test_tensor_that_our_kernels_do_not_know_goes_through_transformers(tmp_path):
    save_model(tmp_path, random_model("granite"))
    weights = load_file(tmp_path / "model.safetensors") | {"value_head.weight": torch.ones(3)}
    save_file(weights, tmp_path / "model.safetensors")
    async with AsyncEngine(tmp_path) as engine:
        assert re.search(r"transformers' granite.*because .*value_head\.weight", engine.device)


def test_context_ends_where_one_type_of_layer_would_switch_its_rotations(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    switching = plain | {"rope_type": "longrope", "original_max_position_embeddings": 64}
    switching |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 4.0}
    rope = {"sliding_attention": plain, "full_attention": switching}
    config = Gemma3TextConfig(head_dim=8, max_position_embeddings=256, rope_parameters=rope)
    config.save_pretrained(tmp_path)
    assert HfConfig(tmp_path, None).max_positions == 64


async def test_real_gpt2():
    name = "openai-community/gpt2"
    async with AsyncEngine(name) as engine:
        prompts = ["The capital of France is", "1, 2, 3, 4,", "Hi"]
        model = AutoModelForCausalLM.from_pretrained(name)
        await assert_greedy_as_in_transformers(engine, model, prompts, 50257)
        params = SamplingParams(temperature=0, regex=" [0-9]{1,3}", presence_penalty=0.1)
        assert (await engine.generate("1, 2, 3, 4,", params)).text == " 5"
        assert engine.context_length == 1024


async def test_real_gpt2_is_served_in_bfloat16_though_rounding_puts_it_far_off():
    async with AsyncEngine("openai-community/gpt2", dtype="bfloat16") as engine:
        assert "bfloat16" in engine.device
        params = SamplingParams(temperature=0, max_tokens=1)
        assert (await engine.generate("1, 2, 3, 4,", params)).text == " 5"


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("lfm2", {}, "logits are off"),
        ("bert", {}, "mask is not causal"),
        ("bloom", {}, "no call to the attention interface"),
        ("gpt_oss", EXPERTS, "attention sinks"),
    ],
)
async def test_architecture_that_would_be_wrong_is_refused_by_name(
    tmp_path, family, settings, reason
):
    folder = save_model(tmp_path, random_model(family, **settings))
    with pytest.raises(LoadError, match=f"'{family}' cannot be served.*{reason}"):
        await AsyncEngine(folder, dtype="float32").__aenter__()


@pytest.fixture
def olmo(tmp_path):
    return save_model(tmp_path, random_model("olmo2"))


def open_model(folder, dtype):
    cache = CpuCache()
    return HfModel(HfConfig(folder, None), dtype, torch.device("cpu"), cache), cache


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_type_does_not_hide_a_fault_of_a_few_percent(olmo, monkeypatch, dtype):
    forward = Olmo2MLP.forward

    def leaking(mlp, x):
        """As a convolution would. In a batch, a token's neighbour may be another request's."""
        return forward(mlp, x + 0.01 * functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(Olmo2MLP, "forward", leaking)
    with pytest.raises(LoadError, match=r"off by [1-4]\.\d%, and not through rounding"):
        open_model(olmo, dtype)


def test_fault_that_only_the_half_type_has_is_refused(olmo, monkeypatch):
    attend = cpu_cache._attend

    def blunted(q, k, v, mask, scale, cap):
        return attend(q, k, v, mask, scale * (1 if q.dtype == torch.float32 else 0.9), cap)

    monkeypatch.setattr(cpu_cache, "_attend", blunted)
    with pytest.raises(LoadError, match="where rounding explains"):
        open_model(olmo, torch.bfloat16)


def test_overflow_in_float16_is_refused(tmp_path):
    model = random_model("olmo2")
    model.model.norm.weight.data *= 3e4
    with pytest.raises(LoadError, match="not finite"):
        open_model(save_model(tmp_path, model), torch.float16)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.families] * (name != "mixtral")) for name in FAMILIES],
)
def test_check_in_float32_leaves_the_model_and_its_cache_as_they_were(
    tmp_path, monkeypatch, family
):
    random_model(family, pad_token_id=0, **FAMILIES[family]).save_pretrained(tmp_path)
    step, outcomes = Step.of([Span(0, 0, (5, 6, 7), (0,))], (2,), ()), []
    # Rounding exceeds only the first, so only that load computes in float32.
    for tolerance in (1e-4, math.inf):
        monkeypatch.setattr(hf_model, "_HALF_TOLERANCE", tolerance)
        model, cache = open_model(tmp_path, torch.bfloat16)
        outcomes.append((model.forward(step).tolist(), cache.block_bytes))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("argument", "reason"),
    [("indices", "attention takes indices"), ("attention_mask", "mask of its own")],
)
async def test_argument_that_attention_would_ignore_is_refused(olmo, monkeypatch, argument, reason):
    forward = Olmo2Attention.forward

    def with_argument(*arguments, **keywords):
        return forward(*arguments, **keywords | {argument: torch.zeros(1, 1, 1, 1)})

    monkeypatch.setattr(Olmo2Attention, "forward", with_argument)
    with pytest.raises(LoadError, match=f"'olmo2' cannot be served.*{reason}"):
        await AsyncEngine(olmo).__aenter__()


@pytest.mark.parametrize("option", [{"quantization": "int8"}, {"load_format": "dummy"}], ids=str)
async def test_option_of_our_own_kernels_is_refused(olmo, option):
    with pytest.raises(LoadError, match=f"{next(iter(option))} cannot be .* olmo2 runs through"):
        await AsyncEngine(olmo, **option).__aenter__()


async def test_missing_tensor_is_refused_and_not_made_up(olmo):
    weights = load_file(olmo / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, olmo / "model.safetensors")
    with pytest.raises(LoadError, match=r"lack model\.norm\.weight"):
        await AsyncEngine(olmo).__aenter__()


async def test_neither_a_pickle_nor_the_models_own_code_is_loaded(olmo):
    torch.save(load_file(olmo / "model.safetensors"), olmo / "pytorch_model.bin")
    (olmo / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="safetensors"):
        await AsyncEngine(olmo).__aenter__()

    (olmo / "own.py").write_text(f"open({str(olmo / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (olmo / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match="'own' cannot be served"):
        await AsyncEngine(olmo).__aenter__()
    assert not (olmo / "ran").exists()

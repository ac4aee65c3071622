"""Each family against transformers, through the files that transformers saves."""

import json
import re

import anyio
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from headrace import AsyncEngine
from headrace.backends.cpu.library import INSTRUCTION_SETS, supports
from headrace.model.config import read_config
from headrace.model.families import FAMILIES, MULTIMODAL
from tests.support.devices import all_logits, open_backend, random_tokens, read_model, row_errors
from tests.support.models import (
    FAMILY_SETTINGS,
    TINY,
    random_model,
    randomized,
    save_model,
    tiny_settings,
)

NATIVE = next(filter(supports, INSTRUCTION_SETS))
# Several, since an early token that gets other experts moves every later row of its prompt.
PROMPTS = [random_tokens(70, TINY["vocab_size"], seed) for seed in range(5)]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
    }
}
MODELS = {
    "llama": ("llama", {}),
    "llama, no grouping": ("llama", {"num_key_value_heads": 4}),
    "llama, one KV head, tied": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, large epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "llama, linear rope": ("llama", rope("linear", factor=4.0)),
    "llama, llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2, yarn": ("qwen2", rope("yarn", factor=32.0, **ORIGINAL)),
    "qwen2, unused window": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2, window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3, wide heads": ("qwen3", {"head_dim": 40}),
    "qwen3, biases, tuned yarn": (
        "qwen3",
        {"attention_bias": True}
        | rope("yarn", factor=32.0, beta_fast=4, attention_factor=0.9, truncate=False, **ORIGINAL),
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "mistral, window": ("mistral", {"sliding_window": 20}),
    **{family: (family, {}) for family in FAMILY_SETTINGS},
    "qwen3_moe, dense layer, weights that sum to 1": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": True},
    ),
    "qwen3_moe, every second layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "qwen3_5_text, biases, yarn": (
        "qwen3_5_text",
        {"attention_bias": True} | rope("yarn", factor=32.0, partial_rotary_factor=0.5, **ORIGINAL),
    ),
    "gemma3_text, scaled rope": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    ),
    "gemma4_text, dense": (
        "gemma4_text",
        {"enable_moe_block": False, "attention_k_eq_v": False, "attention_bias": True},
    ),
    "gemma4_text, own KV, no layer inputs": (
        "gemma4_text",
        {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    ),
    "phi3, short factors": ("phi3", LONGROPE | {"original_max_position_embeddings": 128}),
    "granite, biases, tied": (
        "granite",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "smollm3, window without rope": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "lfm2, width as given": ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False}),
}


def our_logits(kind, folder, **options):
    with open_backend(kind, *read_model(folder), **options) as run:
        return torch.cat(all_logits(run, PROMPTS, chunks=(1, 30)))


@torch.no_grad()
def their_logits(model, dtype=torch.float32):
    # Parameters alone: `model.to` would round the rotary frequencies too.
    parameters = {name: weight.to(dtype) for name, weight in model.named_parameters()}
    # Only this implementation has softcaps and sinks.
    model.set_attn_implementation("eager")
    return torch.func.functional_call(model, parameters, torch.tensor(PROMPTS)).logits.flatten(0, 1)


def assert_as_close_as_transformers_in(dtype, logits, model):
    exact = their_logits(model)
    ours, theirs = row_errors(logits, exact), row_errors(their_logits(model, dtype), exact)
    if any("experts" in name for name in model.state_dict()):
        # Any rounding gives a token other experts now and then, which moves its row a long way.
        # The kernels' own tests round as the kernels do, and so can bound every row.
        assert ours.median() < theirs.median()
    else:
        assert ours.mean() < theirs.mean()
        assert ours.max() < 2 * theirs.max()


def assert_matches(folder, model):
    assert row_errors(our_logits("reference", folder), their_logits(model)).max() < 2e-5
    assert_as_close_as_transformers_in(torch.bfloat16, our_logits(NATIVE, folder), model)


@pytest.mark.parametrize(("family", "settings"), MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, family, settings):
    model = random_model(family, **settings)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model)


def test_every_family_is_compared():
    assert {family for family, _ in MODELS.values()} == FAMILIES.keys()


def test_manual_lists_exactly_these_families(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/models.md").read_text()
    rows = [line.split("|") for line in manual.splitlines() if line.startswith("| ")]
    listed = [re.findall("`(.+?)`", row[2]) for row in rows if row[1].strip() != "transformers"]
    assert FAMILIES.keys() | MULTIMODAL.keys() <= {name for names in listed for name in names}


def test_long_factors_match_transformers_on_a_prompt_past_the_original_context(tmp_path):
    model = random_model("phi3", **LONGROPE, **ORIGINAL)
    model.save_pretrained(tmp_path)
    _, source = read_model(tmp_path)
    with open_backend("reference", read_config(tmp_path, context_length=100), source) as run:
        logits = torch.cat(all_logits(run, PROMPTS, chunks=(1, 30)))
    assert row_errors(logits, their_logits(model)).max() < 2e-5


def test_mistral_with_a_window_in_some_layers(tmp_path):
    model = random_model("ministral")
    model.save_pretrained(tmp_path)
    raw = json.loads((tmp_path / "config.json").read_text())
    raw |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("stacked", [False, True], ids=["apart", "stacked"])
def test_experts_stored_either_way(tmp_path, family, stacked):
    model = random_model(family)
    model.config.save_pretrained(tmp_path)
    tensors = {}
    for name, tensor in model.state_dict().items():
        module, _, stack = name.rpartition(".experts.")
        if stacked or not module:
            tensors[name] = tensor
            continue
        kinds = stack.removesuffix("_proj").split("_")
        for expert, rows in enumerate(tensor):
            for kind, part in zip(kinds, rows.chunk(len(kinds)), strict=True):
                tensors[f"{module}.experts.{expert}.{kind}_proj.weight"] = part
    save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


async def device_of(folder):
    async with AsyncEngine(folder) as engine:
        return engine.device


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
VISION |= {"num_hidden_layers": 1, "depth": 1, "num_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("whole", "text"), [*MULTIMODAL.items(), ("mistral3", "ministral3")], ids=str
)
def test_multimodal_checkpoint_serves_its_text_model(tmp_path, whole, text):
    settings = {"model_type": text} | tiny_settings(text)
    if text == "gemma3_text":
        settings["final_logit_softcapping"] = None  # transformers' outer model leaves it out.
    config = AutoConfig.for_model(whole, text_config=settings, vision_config=dict(VISION))
    model = randomized(AutoModelForImageTextToText.from_config(config))
    assert_matches(save_model(tmp_path, model), model)
    assert anyio.run(device_of, tmp_path).startswith(f"cpu ({NATIVE}")


def test_published_phi_that_names_code_of_its_own_runs_on_the_kernels(tmp_path):
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    save_model(tmp_path, random_model("phi3", auto_map=auto_map))
    assert anyio.run(device_of, tmp_path).startswith(f"cpu ({NATIVE}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_every_kind_of_weight_file(tmp_path, dtype, sharded):
    random_model("qwen2").to(dtype).save_pretrained(
        tmp_path, max_shard_size="40kB" if sharded else "1GB"
    )
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == sharded
    assert_matches(tmp_path, random_model("qwen2"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_reference_computes_in_half_types(tiny_llama, dtype):
    logits = our_logits("reference", tiny_llama, dtype=dtype)
    assert torch.equal(logits, logits.to(getattr(torch, dtype)).float())
    assert_as_close_as_transformers_in(getattr(torch, dtype), logits, random_model())


@pytest.mark.parametrize("left_out", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_table_is_found_under_either_name(tmp_path, left_out):
    model = random_model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    tensors = {name: t.clone() for name, t in model.state_dict().items() if name != left_out}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


def test_stored_head_outranks_a_config_that_calls_it_tied(tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path)
    random_model(tie_word_embeddings=True).config.save_pretrained(tmp_path)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "name", ["llama", "llama, llama3 rope", "qwen2, yarn", "qwen3_5_moe_text", "gemma4_text"]
)
def test_applications_default_dtype_changes_nothing(tmp_path, name):
    family, settings = MODELS[name]
    random_model(family, **settings).save_pretrained(tmp_path)
    expected = {kind: our_logits(kind, tmp_path) for kind in ("reference", NATIVE)}
    torch.set_default_dtype(torch.bfloat16)
    try:
        for kind, logits in expected.items():
            assert torch.equal(our_logits(kind, tmp_path), logits)
    finally:
        torch.set_default_dtype(torch.float32)

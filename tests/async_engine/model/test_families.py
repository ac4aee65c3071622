"""Each family against transformers, through the files that transformers saves."""

import pytest
import torch
from safetensors.torch import save_file

from headrace.backends.cpu.library import INSTRUCTION_SETS, supports
from tests.support.devices import all_logits, open_backend, random_tokens, read_model, row_errors
from tests.support.models import TINY, random_model

NATIVE = next(filter(supports, INSTRUCTION_SETS))
TOKENS = random_tokens(70, TINY["vocab_size"])


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 32}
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
}


def our_logits(kind, folder, **options):
    with open_backend(kind, *read_model(folder), **options) as run:
        return all_logits(run, [TOKENS], chunks=(1, 30))[0]


@torch.no_grad()
def their_logits(model, dtype=torch.float32):
    # Parameters alone: `model.to` would round the rotary frequencies too.
    parameters = {name: weight.to(dtype) for name, weight in model.named_parameters()}
    return torch.func.functional_call(model, parameters, torch.tensor([TOKENS])).logits[0]


def assert_as_close_as_transformers_in(dtype, logits, model):
    exact = their_logits(model)
    ours, theirs = row_errors(logits, exact), row_errors(their_logits(model, dtype), exact)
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


@pytest.mark.parametrize("name", ["llama", "llama, llama3 rope", "qwen2, yarn"])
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

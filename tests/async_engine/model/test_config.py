import json

import pytest
import torch

from headrace.errors import LoadError
from headrace.model.config import read_config

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def read(tmp_path):
    def read(model_type="llama", context_length=None, **settings):
        raw = {"model_type": model_type} | SIZES | settings
        (tmp_path / "config.json").write_text(json.dumps(raw))
        return read_config(tmp_path, context_length)

    return read


def refusal(read, *args, **settings):
    with pytest.raises(LoadError) as caught:
        read(*args, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value).rpartition("config.json")[2]


def test_older_llama_file_leaves_out_what_has_a_default(read):
    config = read(num_key_value_heads=None, rope_scaling=None, torch_dtype="float16")
    assert (config.kv_heads, config.head_dim, config.windows) == (4, 64, (0, 0, 0))
    assert config.rope_frequencies[16] == pytest.approx(10_000**-0.5)
    assert config.dtype == torch.float16
    assert not config.tied_embeddings


def test_keys_that_change_no_output_are_let_through(read):
    harmless = {
        "architectures": ["LlamaForCausalLM"],
        "attention_dropout": 0.1,
        "is_llama_config": True,
        "pretraining_tp": 1,
        "rope_interleaved": False,
        "quantization_config": None,
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "unsloth_fixed": True,
        "use_cache": False,
    }
    assert read(**harmless) == read()


@pytest.mark.parametrize(
    ("kind", "scaling"), [("linear", {"factor": 2.0}), ("llama3", LLAMA3), ("yarn", YARN)]
)
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_every_spelling_of_rope_means_the_same(read, kind, scaling, type_key):
    plain = {"rope_type": "default", "rope_theta": 5e5}
    new = read(rope_parameters=plain | scaling | {"rope_type": kind})
    added = {type_key: kind} | scaling

    assert read(rope_theta=500_000, rope_scaling=added) == new
    assert read(rope_parameters=plain, rope_scaling=added) == new
    assert read(rope_parameters=plain | scaling | {"rope_type": kind}, rope_scaling=None) == new
    assert read(rope_parameters=plain) == read(rope_theta=5e5) != new


def test_yarn_lengthens_the_context(read):
    assert read("qwen2", rope_scaling={"type": "yarn"} | YARN).max_positions == 131_072


def test_attn_factor_multiplies_yarns_scale(read):
    yarn = {"rope_type": "yarn"} | YARN
    assert read("qwen3", rope_scaling=yarn).rope_scale == pytest.approx(1.1386294)
    undone = read("qwen3", rope_scaling=yarn | {"attn_factor": 0.8782488562869419})
    assert undone.rope_scale == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("mistral", {"sliding_window": 4096}, (4096, 4096, 4096)),
        ("mistral", {"sliding_window": None}, (0, 0, 0)),
        ("qwen2", {"sliding_window": 99, "use_sliding_window": False}, (0, 0, 0)),
        (
            "qwen2",
            {"sliding_window": 99, "use_sliding_window": True, "max_window_layers": 2},
            (0, 0, 99),
        ),
        (
            "qwen3",
            {
                "sliding_window": 99,
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            },
            (99, 0, 99),
        ),
    ],
)
def test_windows(read, family, settings, windows):
    assert read(family, **settings).windows == windows


def test_context_length_may_only_shorten_the_context(read):
    assert read(context_length=100).max_positions == 100
    assert "context_length is 32769, past the model's 32768" in refusal(read, context_length=32769)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}, "mrope"),
        ({"rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]}}, "mrope_section"),
        ({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 0.1} | YARN}, "llama_4_scaling"),
        ({"rope_scaling": {"factor": 4.0}}, "factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3", "mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"num_local_experts": 8}, "num_local_experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_feature_that_is_not_implemented_is_refused_by_name(read, settings, named):
    assert named in refusal(read, **settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_size": "256"}, "hidden_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_hidden_layers": 0}, "layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 3}, "head_dim"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rope_scaling": {"type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window"),
    ],
    ids=str,
)
def test_impossible_value_is_refused_by_name(read, settings, named):
    assert named in refusal(read, **settings)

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


def windows_of(model):
    return tuple(layer.mixer.window for layer in model.layers)


def refusal(read, *args, **settings):
    with pytest.raises(LoadError) as caught:
        read(*args, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value).rpartition("config.json")[2]


def test_older_llama_file_leaves_out_what_has_a_default(read):
    config = read(num_key_value_heads=None, rope_scaling=None, torch_dtype="float16")
    assert [(cache.heads, cache.head_dim) for cache in config.caches] == [(4, 64)] * 3
    assert windows_of(config) == (0, 0, 0)
    assert config.ropes[0].frequencies[16] == pytest.approx(10_000**-0.5)
    assert config.dtype == torch.float16
    assert not config.tied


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
        "norm_eps": 0.5,
        "text_config": {"hidden_size": 8},
        "use_cache": False,
    }
    assert repr(read(**harmless)) == repr(read())


@pytest.mark.parametrize(
    ("kind", "scaling"), [("linear", {"factor": 2.0}), ("llama3", LLAMA3), ("yarn", YARN)]
)
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_every_spelling_of_rope_means_the_same(read, kind, scaling, type_key):
    def said(**settings):
        return repr(read(**settings))

    plain = {"rope_type": "default", "rope_theta": 5e5}
    new = said(rope_parameters=plain | scaling | {"rope_type": kind})
    added = {type_key: kind} | scaling

    assert said(rope_theta=500_000, rope_scaling=added) == new
    assert said(rope_parameters=plain, rope_scaling=added) == new
    assert said(rope_parameters=plain | scaling | {"rope_type": kind}, rope_scaling=None) == new
    assert said(rope_parameters=plain) == said(rope_theta=5e5) != new


def test_yarn_lengthens_the_context(read):
    assert read("qwen2", rope_scaling={"type": "yarn"} | YARN).max_positions == 131_072


def test_longrope_takes_its_factors_from_the_context_length(read):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "type": "longrope"}
    settings = {"rope_scaling": factors, "original_max_position_embeddings": 4096}
    default, short, long = (read("phi3", length, **settings) for length in (None, 4096, 4097))
    assert [model.max_positions for model in (default, short, long)] == [4096, 4096, 4097]
    assert [model.ropes[0].frequencies[0] for model in (default, short, long)] == [1, 1, 0.25]
    assert "past the model's 32768" in refusal(read, "phi3", 32769, **settings)


def test_attn_factor_multiplies_yarns_scale(read):
    yarn = {"rope_type": "yarn"} | YARN
    assert read("qwen3", rope_scaling=yarn).ropes[0].scale == pytest.approx(1.1386294)
    undone = read("qwen3", rope_scaling=yarn | {"attn_factor": 0.8782488562869419})
    assert undone.ropes[0].scale == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("mistral", {"sliding_window": 4096}, (4096, 4096, 4096)),
        ("mistral", {"sliding_window": None}, (0, 0, 0)),
        (
            "mistral",
            {"sliding_window": 99, "layer_types": ["full_attention", *["sliding_attention"] * 2]},
            (0, 99, 99),
        ),
        ("gemma3_text", {"sliding_window": 99, "sliding_window_pattern": 3}, (99, 99, 0)),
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
    assert windows_of(read(family, **settings)) == windows


def test_context_length_may_only_shorten_the_context(read):
    assert read(context_length=100).max_positions == 100
    assert "context_length is 32769, past the model's 32768" in refusal(read, context_length=32769)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "olmo2"}, "model_type is 'olmo2'"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["LlavaForConditionalGeneration"]}, "LlavaForConditionalGeneration"),
        (
            {
                "model_type": "mistral",
                "layer_types": ["full_attention"] * 3,
                "auto_map": {"a": "b"},
            },
            "auto_map",
        ),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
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
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "quark"}}, "quark"),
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
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 0}, "experts.0.gate_proj"),
        ({"model_type": "lfm2", "layer_types": ["conv"] * 3}, "no layer of attention"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"rope_scaling": {"type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window"),
    ],
    ids=str,
)
def test_impossible_value_is_refused_by_name(read, settings, named):
    assert named in refusal(read, **settings)


def test_gpt_oss_clamps_at_seven_if_its_config_names_no_limit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))

    assert read_config(tmp_path).layers[0].experts.activation.limit == 7

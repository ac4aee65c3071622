"""The widths of real models, with one layer of each kind that they have."""

import dataclasses
import json
import tempfile
from pathlib import Path

from headrace import load_tests
from headrace.model.config import read_config
from tests.support.models import tiny_settings

_SIZES = "vocab_size", "hidden_size", "intermediate_size"
_HEADS = "num_attention_heads", "num_key_value_heads", "head_dim"


def _shape(family, sizes, heads, **settings):
    widths = dict(zip((*_SIZES, *_HEADS), (*sizes, *heads), strict=True))
    widths |= {"model_type": family, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    return tiny_settings(family) | widths | settings


def _qwen3_5(family, sizes, heads, value_heads, **settings):
    return _shape(
        family,
        sizes,
        heads,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **settings,
    )


_BY_FAMILY = {
    "gemma-2-2b": _shape("gemma2", (256_000, 2304, 9216), (8, 4, 256), sliding_window=4096),
    "gemma-4-e2b": _shape(
        "gemma4_text",
        (262_144, 1536, 6144),
        (8, 1, 256),
        global_head_dim=512,
        sliding_window=512,
        attention_k_eq_v=False,
        enable_moe_block=False,
        # Four layers of these make a row of the table as long as the real 35 layers do.
        hidden_size_per_layer_input=2240,
        vocab_size_per_layer_input=262_144,
    ),
    "gemma-4-26b": _shape(
        "gemma4_text",
        (262_144, 2816, 2112),
        (16, 8, 256),
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        global_head_dim=512,
        num_global_key_value_heads=2,
        sliding_window=1024,
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gpt-oss-20b": _shape(
        "gpt_oss",
        (201_088, 2880, 2880),
        (64, 8, 64),
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
    "lfm2-1.2b": _shape("lfm2", (65_536, 2048, 12_288), (32, 8, 64), conv_bias=False),
    "ministral-3-3b": _shape("ministral3", (131_072, 3072, 9216), (32, 8, 128)),
    "phi-4-mini": _shape("phi3", (200_064, 3072, 8192), (24, 8, 128), sliding_window=None),
    "qwen-3.5-27b": _qwen3_5("qwen3_5_text", (248_320, 5120, 17_408), (24, 4, 256), 48),
    # As many experts as the largest models have, at a width that a small card holds.
    "qwen-3.5-512-experts": _qwen3_5(
        "qwen3_5_moe_text",
        (248_320, 2048, 5120),
        (16, 2, 256),
        32,
        num_experts=512,
        num_experts_per_tok=10,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
}
FAMILY_SHAPES = tuple(_BY_FAMILY)


def save_real_shape(folder, name):
    (folder / "config.json").write_text(json.dumps(_BY_FAMILY[name]))
    return folder


def real_shape(name):
    """One of FAMILY_SHAPES, or two layers of one of the benchmark's shapes."""
    if name in _BY_FAMILY:
        with tempfile.TemporaryDirectory() as folder:
            return read_config(save_real_shape(Path(folder), name))
    model = read_config(Path(load_tests.__file__).parent / "shapes" / name)
    return dataclasses.replace(model, layers=model.layers[:2])

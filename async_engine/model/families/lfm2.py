"""LFM2 and LFM2.5. Most layers use a short gated convolution in place of attention."""

from dataclasses import replace
from typing import Any

from headrace.model.description import Attention, Convolution, Layer, Model, ShortConvolution
from headrace.model.families.parts import Family, Parts
from headrace.model.stored import linear, taps, vector


def describe(parts: Parts) -> Model:
    parts.epsilon = parts.config.norm_eps

    def layer(index: int) -> Layer:
        at = f"model.layers.{index}"
        return Layer(
            parts.norm(f"{at}.operator_norm"),
            (_convolution if parts.layer_type(index) == "conv" else _attention)(parts, index),
            parts.norm(f"{at}.ffn_norm"),
            parts.dense(f"{at}.feed_forward", _width(parts.config), names=("w1", "w3", "w2")),
        )

    model = parts.model(map(layer, parts.indexes))
    return replace(model, final_norm=parts.norm("model.embedding_norm"))


def _attention(parts: Parts, index: int) -> Attention:
    plain, at = parts.attention(index), f"model.layers.{index}.self_attn"
    return replace(
        plain,
        output=linear({f"{at}.out_proj": parts.hidden}, plain.output.inputs),
        query_norm=parts.norm(f"{at}.q_layernorm", plain.cache.head_dim),
        key_norm=parts.norm(f"{at}.k_layernorm", plain.cache.head_dim),
    )


def _convolution(parts: Parts, index: int) -> ShortConvolution:
    hidden, bias, at = parts.hidden, parts.config.conv_bias, f"model.layers.{index}.conv"
    return ShortConvolution(
        linear({f"{at}.in_proj": 3 * hidden}, hidden, bias),
        linear({f"{at}.out_proj": hidden}, hidden, bias),
        Convolution(
            taps(f"{at}.conv.weight", parts.config.conv_L_cache, hidden),
            vector(f"{at}.conv.bias", hidden) if bias else None,
            gated=True,
        ),
    )


def _width(config: Any) -> int:
    width: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return width


FAMILIES = {"lfm2": Family(describe)}

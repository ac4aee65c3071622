"""Gemma 2 and Gemma 3, which norm each result as well as each input."""

from dataclasses import replace
from functools import partial

from headrace.model.description import GELU_TANH, Attention, Layer, Model
from headrace.model.families.parts import Family, Parts


def describe(parts: Parts, head_norms: bool) -> Model:
    config = parts.config
    parts.norm_offset = 1.0

    def attention(index: int) -> Attention:
        return replace(
            parts.attention(index, config.attention_bias, head_norms),
            scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping or 0.0,
        )

    return model(parts, [layer(parts, index, attention(index)) for index in parts.indexes])


def layer(parts: Parts, index: int, attention: Attention, width: int | None = None) -> Layer:
    at = f"model.layers.{index}"
    return Layer(
        parts.norm(f"{at}.input_layernorm"),
        attention,
        parts.norm(f"{at}.pre_feedforward_layernorm"),
        parts.dense(f"{at}.mlp", width, activation=GELU_TANH),
        after_mixer=parts.norm(f"{at}.post_attention_layernorm"),
        after_feed_forward=parts.norm(f"{at}.post_feedforward_layernorm"),
    )


def model(parts: Parts, layers: list[Layer]) -> Model:
    return replace(
        parts.model(layers),
        embedding_scale=parts.hidden**0.5,
        logit_softcap=parts.config.final_logit_softcapping or 0.0,
    )


# A Gemma goes by `hidden_activation`, whatever `hidden_act` says.
IMPLEMENTS = {"hidden_act", "final_logit_softcapping"}
ONLY = {"hidden_activation": ("gelu_pytorch_tanh",)}

FAMILIES = {
    "gemma2": Family(
        partial(describe, head_norms=False), IMPLEMENTS | {"attn_logit_softcapping"}, ONLY
    ),
    "gemma3_text": Family(partial(describe, head_norms=True), IMPLEMENTS, ONLY),
}

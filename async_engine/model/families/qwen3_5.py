"""Qwen 3.5, dense or with experts. Most layers use the gated delta rule in place of attention."""

from dataclasses import replace

from headrace.model.description import Attention, Convolution, DeltaRule, Layer, Model, Norm
from headrace.model.families import qwen
from headrace.model.families.parts import Family, Parts
from headrace.model.stored import Stored, linear, taps, vector


def describe(parts: Parts) -> Model:
    parts.norm_offset = 1.0
    # The checkpoint also has a layer that predicts several tokens at once.
    return replace(parts.model(_layer(parts, index) for index in parts.indexes), unused=("mtp.",))


def _layer(parts: Parts, index: int) -> Layer:
    is_recurrent = parts.layer_type(index) == "linear_attention"
    mixer = _delta_rule(parts, index) if is_recurrent else _gated_attention(parts, index)
    if not getattr(parts.config, "num_experts", 0):
        return parts.layer(index, mixer)
    at = f"model.layers.{index}.mlp.shared_expert"
    shared = parts.dense(at, parts.config.shared_expert_intermediate_size)
    shared = replace(shared, share=linear({f"{at}_gate": 1}, parts.hidden))
    return parts.layer(index, mixer, shared, qwen.experts(parts, index))


def _gated_attention(parts: Parts, index: int) -> Attention:
    plain = parts.attention(index, parts.config.attention_bias, head_norms=True)
    heads, dim = plain.heads, plain.cache.head_dim

    def with_gates_last(stored: tuple[Stored, ...]) -> tuple[Stored, ...]:
        """q_proj has each head's query and then its gate."""
        whole = stored[0]._replace(shape=(2 * heads * dim, *stored[0].shape[1:]))
        runs = [whole._replace(part=(slice(i * dim, (i + 1) * dim),)) for i in range(2 * heads)]
        return (*runs[0::2], *stored[1:], *runs[1::2])

    projection = replace(
        plain.input,
        outputs=plain.input.outputs + heads * dim,
        parts=with_gates_last(plain.input.parts),
        bias=plain.input.bias and with_gates_last(plain.input.bias),
    )
    return replace(plain, input=projection, gated=True)


def _delta_rule(parts: Parts, index: int) -> DeltaRule:
    config, at = parts.config, f"model.layers.{index}.linear_attn"
    key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
    heads, dim = config.linear_num_value_heads, config.linear_value_head_dim
    if min(key_heads, key_dim) < 1 or heads % key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    channels = 2 * key_heads * key_dim + heads * dim
    widths = {"qkv": channels, "z": heads * dim, "b": heads, "a": heads}
    return DeltaRule(
        linear({f"{at}.in_proj_{name}": width for name, width in widths.items()}, parts.hidden),
        linear({f"{at}.out_proj": parts.hidden}, heads * dim),
        Convolution(taps(f"{at}.conv1d.weight", config.linear_conv_kernel_dim, channels)),
        key_heads,
        key_dim,
        heads,
        dim,
        vector(f"{at}.A_log", heads),
        vector(f"{at}.dt_bias", heads),
        # Alone among the norms, it is stored with no offset.
        Norm(vector(f"{at}.norm.weight", dim), parts.epsilon),
    )


# In text the three position axes of mrope are equal, which makes it an ordinary rope.
_ROPE = {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_GATED = {"attn_output_gate": (True,)}

FAMILIES = {
    "qwen3_5_text": Family(describe, _ROPE, _GATED),
    "qwen3_5_moe_text": Family(describe, _ROPE | {"num_experts"}, _GATED),
}

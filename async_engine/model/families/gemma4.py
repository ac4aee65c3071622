"""Gemma 4: per-layer inputs and shared KV in the small models, and experts in a large one."""

from dataclasses import replace

from headrace.model.description import (
    GELU_TANH,
    Attention,
    InputGate,
    KvCache,
    Layer,
    LayerInputs,
    Model,
    Norm,
)
from headrace.model.families import gemma
from headrace.model.families.parts import Family, Parts
from headrace.model.stored import constant, linear, vector


def describe(parts: Parts) -> Model:
    config = parts.config
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    latest_caches: dict[str, KvCache] = {}
    layers, unused = [], []
    for index in parts.indexes:
        at, kind, width = f"model.layers.{index}", parts.layer_type(index), config.intermediate_size
        if index < first_sharing:
            attention = _attention(parts, index)
            latest_caches[kind] = attention.cache
        else:
            attention = _reading(_attention(parts, index), latest_caches[kind])
            unused += [f"{at}.self_attn.k_", f"{at}.self_attn.v_"]
            width *= 2 if config.use_double_wide_mlp else 1
        layer = gemma.layer(parts, index, attention, width)
        if config.enable_moe_block:
            layer = _with_experts(parts, at, layer)
        gate = _input_gate(parts, at) if config.hidden_size_per_layer_input else None
        layers.append(replace(layer, input_gate=gate, scale=vector(f"{at}.layer_scalar", 1)))
    inputs = _layer_inputs(parts) if config.hidden_size_per_layer_input else None
    return replace(gemma.model(parts, layers), layer_inputs=inputs, unused=tuple(unused))


def _attention(parts: Parts, index: int) -> Attention:
    config, own = parts.config, parts.config.per_layer_config[index]
    cache = KvCache(own.num_key_value_heads, own.head_dim)
    attention = parts.attention(index, config.attention_bias, head_norms=True, cache=cache)
    projection = attention.input
    if config.attention_k_eq_v and parts.layer_type(index) == "full_attention":
        # The keys' rows stand in for the values' too.
        weights, bias = (stored[:2] + stored[1:2] for stored in (projection.parts, projection.bias))
        projection = replace(projection, parts=weights, bias=bias)
    value_norm = Norm(constant(1.0, cache.head_dim), parts.epsilon)
    return replace(attention, input=projection, scale=1.0, value_norm=value_norm)


def _reading(attention: Attention, cache: KvCache) -> Attention:
    """With queries alone, for the keys and values of an earlier layer."""
    whole = attention.input
    queries = replace(
        whole, outputs=attention.output.inputs, parts=whole.parts[:1], bias=whole.bias[:1]
    )
    return replace(
        attention, input=queries, cache=cache, stores=False, key_norm=None, value_norm=None
    )


def _with_experts(parts: Parts, at: str, layer: Layer) -> Layer:
    config, hidden = parts.config, parts.hidden
    count, chosen, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    experts = replace(
        parts.experts(f"{at}.experts", f"{at}.router.proj", count, chosen, width),
        activation=GELU_TANH,
        scales=vector(f"{at}.router.per_expert_scale", count),
        norm=parts.norm(f"{at}.pre_feedforward_layernorm_2"),
        router_norm=Norm(vector(f"{at}.router.scale", hidden, factor=hidden**-0.5), parts.epsilon),
        post_norm=parts.norm(f"{at}.post_feedforward_layernorm_2"),
    )
    assert layer.dense
    dense = replace(layer.dense, post_norm=parts.norm(f"{at}.post_feedforward_layernorm_1"))
    return replace(layer, dense=dense, experts=experts)


def _input_gate(parts: Parts, at: str) -> InputGate:
    width = parts.config.hidden_size_per_layer_input
    return InputGate(
        linear({f"{at}.per_layer_input_gate": width}, parts.hidden),
        GELU_TANH,
        linear({f"{at}.per_layer_projection": parts.hidden}, width),
        parts.norm(f"{at}.post_per_layer_input_norm"),
    )


def _layer_inputs(parts: Parts) -> LayerInputs:
    config, width = parts.config, parts.config.hidden_size_per_layer_input
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input must not be below vocab_size")
    columns = config.num_hidden_layers * width
    # The sum is divided by the root of 2, so both of its terms are.
    weight = vector("model.per_layer_projection_norm.weight", width, factor=0.5**0.5)
    return LayerInputs(
        linear({"model.embed_tokens_per_layer": config.vocab_size_per_layer_input}, columns),
        (width / 2) ** 0.5,
        linear({"model.per_layer_model_projection": columns}, parts.hidden),
        # The projection is divided by the root of `hidden`, which a norm feels only in its epsilon.
        Norm(weight, parts.epsilon * parts.hidden),
    )


_IMPLEMENTS = gemma.IMPLEMENTS | {"partial_rotary_factor", "num_experts", "per_layer_config"}

FAMILIES = {"gemma4_text": Family(describe, _IMPLEMENTS, gemma.ONLY)}

"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from headrace.model.description import Activation, Experts, Layer, Model
from headrace.model.families.parts import Family, Parts
from headrace.model.stored import Matrix, Stored, vector


def describe(parts: Parts) -> Model:
    def layer(index: int) -> Layer:
        attention = parts.attention(index, parts.config.attention_bias)
        sinks = vector(f"model.layers.{index}.self_attn.sinks", attention.heads)
        return parts.layer(index, replace(attention, sinks=sinks), experts=_experts(parts, index))

    return parts.model(map(layer, parts.indexes))


def _experts(parts: Parts, index: int) -> Experts:
    config, at = parts.config, f"model.layers.{index}.mlp"
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    plain = parts.experts(f"{at}.experts", f"{at}.router", count, chosen, config.intermediate_size)
    # The config class of transformers 5.17 has no defaults for these.
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    return replace(
        plain,
        router=replace(plain.router, bias=(Stored(f"{at}.router.bias", (count,)),)),
        gate_up=_transposed(plain.gate_up, f"{at}.experts.gate_up_proj"),
        down=_transposed(plain.down, f"{at}.experts.down_proj"),
        activation=Activation(slope, limit=limit, value_offset=1.0),
    )


def _transposed(matrix: Matrix, name: str) -> Matrix:
    """Stored as [expert, input, output], where gates and values alternate."""
    halves = [slice(0, None, 2), slice(1, None, 2)] if matrix.gated else [slice(None)]
    picks = [(expert, half) for expert in range(matrix.experts) for half in halves]
    shape = matrix.experts, matrix.inputs, matrix.rows
    return replace(
        matrix,
        parts=tuple(Stored(name, shape, (e, slice(None), half), True) for e, half in picks),
        other_parts=matrix.parts,
        bias=tuple(Stored(f"{name}_bias", (matrix.experts, matrix.rows), pick) for pick in picks),
    )


FAMILIES = {"gpt_oss": Family(describe, {"num_local_experts", "num_experts"})}

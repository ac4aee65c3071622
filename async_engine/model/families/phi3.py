"""Phi-3 and Phi-4, which store their projections already joined."""

from dataclasses import replace

from headrace.model.description import Layer, Model
from headrace.model.families.parts import Family, Parts
from headrace.model.stored import linear


def describe(parts: Parts) -> Model:
    def layer(index: int) -> Layer:
        at = f"model.layers.{index}"
        attention, dense = parts.attention(index), parts.dense(f"{at}.mlp")
        qkv = linear({f"{at}.self_attn.qkv_proj": attention.input.rows}, parts.hidden)
        gate_up = linear({f"{at}.mlp.gate_up_proj": dense.gate_up.rows}, parts.hidden, gated=True)
        return parts.layer(index, replace(attention, input=qkv), replace(dense, gate_up=gate_up))

    return parts.model(map(layer, parts.indexes))


FAMILIES = {"phi3": Family(describe, {"partial_rotary_factor"}, {"layer_types": ()})}

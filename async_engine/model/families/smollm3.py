"""SmolLM3, a Llama that leaves the rope out of some layers."""

from dataclasses import replace

from headrace.model.description import Layer, Model
from headrace.model.families.parts import Family, Parts


def describe(parts: Parts) -> Model:
    config = parts.config

    def layer(index: int) -> Layer:
        attention = parts.attention(index, config.attention_bias)
        # Despite its name, the list has a 1 for each layer that has a rope.
        if not config.no_rope_layers[index]:
            attention = replace(attention, rope=None)
        dense = parts.dense(f"model.layers.{index}.mlp", bias=config.mlp_bias)
        return parts.layer(index, attention, dense)

    return parts.model(map(layer, parts.indexes))


FAMILIES = {"smollm3": Family(describe, {"no_rope_layers"})}

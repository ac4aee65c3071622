"""Llama, and the many models that call themselves one."""

from headrace.model.description import Model
from headrace.model.families.parts import Family, Parts


def describe(parts: Parts) -> Model:
    config = parts.config
    return parts.model(
        parts.layer(
            index,
            parts.attention(index, config.attention_bias),
            parts.dense(f"model.layers.{index}.mlp", bias=config.mlp_bias),
        )
        for index in parts.indexes
    )


# transformers ignores the window here, against the config's evident intent.
FAMILIES = {
    "llama": Family(describe, only={"auto_map": (), "sliding_window": (), "layer_types": ()})
}

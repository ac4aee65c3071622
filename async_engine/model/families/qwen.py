"""Qwen 2 and 2.5, Qwen 3, and Qwen 3's mixtures of experts."""

from dataclasses import replace

from headrace.model.description import Experts, Layer, Model
from headrace.model.families.parts import Family, Parts


def describe_qwen2(parts: Parts) -> Model:
    def layer(index: int) -> Layer:
        attention = parts.attention(index, bias=True)
        return parts.layer(index, replace(attention, output=replace(attention.output, bias=())))

    return parts.model(map(layer, parts.indexes))


def describe_qwen3(parts: Parts) -> Model:
    config = parts.config

    def layer(index: int) -> Layer:
        attention = parts.attention(index, config.attention_bias, head_norms=True)
        if (
            not getattr(config, "num_experts", 0)
            or index in config.mlp_only_layers
            or (index + 1) % config.decoder_sparse_step
        ):
            return parts.layer(index, attention)
        routed = replace(experts(parts, index), weights_sum_to_one=config.norm_topk_prob)
        return parts.layer(index, attention, experts=routed)

    return parts.model(map(layer, parts.indexes))


def experts(parts: Parts, index: int) -> Experts:
    config, at = parts.config, f"model.layers.{index}.mlp"
    return parts.experts(
        f"{at}.experts",
        f"{at}.gate",
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
    )


# transformers ignores the bias here, against the config's evident intent.
_DENSE = {"auto_map": (), "mlp_bias": (False,)}

FAMILIES = {
    "qwen2": Family(describe_qwen2, only=_DENSE),
    "qwen3": Family(describe_qwen3, only=_DENSE),
    "qwen3_moe": Family(describe_qwen3, {"num_experts", "num_local_experts"}, {"layer_types": ()}),
}

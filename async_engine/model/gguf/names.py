"""What a GGUF file calls each tensor that a family asks for."""

import re

# Modules, which have a weight and perhaps a bias.
_OUTER = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_PROJECTIONS = {
    **{f"{kind}_proj": kind for kind in ("gate", "up", "down")},
    **{"w1": "gate", "w3": "up", "w2": "down"},
}
_FEED_FORWARDS = {
    "mlp": "",
    "feed_forward": "",
    "mlp.shared_expert": "_shexp",
    **dict.fromkeys(("experts", "mlp.experts", "block_sparse_moe.experts"), "_exps"),
}
_ROUTERS = (
    *("mlp.gate", "mlp.router", "router.proj"),
    *("block_sparse_moe.gate", "block_sparse_moe.router.layer"),
)
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "ffn_norm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    **{f"self_attn.{kind}_proj": f"attn_{kind}" for kind in ("q", "k", "v", "qkv")},
    **{f"self_attn.{kind}_norm": f"attn_{kind}_norm" for kind in "qk"},
    **{f"self_attn.{kind}_layernorm": f"attn_{kind}_norm" for kind in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    **{
        f"{module}.{projection}": f"ffn_{kind}{ending}"
        for module, ending in _FEED_FORWARDS.items()
        for projection, kind in _PROJECTIONS.items()
    },
    "mlp.gate_up_proj": "ffn_up",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **dict.fromkeys(_ROUTERS, "ffn_gate_inp"),
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
# A layer's tensors that are neither a weight nor a bias.
_LOOSE = {
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_KEEP_THE_NAME_OF_THE_SECOND_NORM = ("gemma2", "gemma3", "gemma4", "gpt-oss", "qwen35", "qwen35moe")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def stored_names(architecture: str, layers: int) -> dict[str, str]:
    """From a checkpoint's names to the file's, for more tensors than any one model has."""
    modules = dict(_IN_A_LAYER)
    if architecture in _KEEP_THE_NAME_OF_THE_SECOND_NORM:
        modules["post_attention_layernorm"] = "post_attention_norm"
    inner = _tensors_of(modules) | _LOOSE
    return _tensors_of(_OUTER) | {
        f"model.layers.{index}.{name}": f"blk.{index}.{stored}"
        for index in range(layers)
        for name, stored in inner.items()
    }


def without_expert(name: str) -> tuple[str, int | None]:
    """The name under which `stored_names` has the whole stack, and the expert's place in it."""
    if not (found := _EXPERT.search(name)):
        return name, None
    return name[: found.start()] + name[found.end() :], int(found[1])


def _tensors_of(modules: dict[str, str]) -> dict[str, str]:
    return {
        f"{module}.{kind}": f"{stored}.{kind}"
        for module, stored in modules.items()
        for kind in ("weight", "bias")
    }

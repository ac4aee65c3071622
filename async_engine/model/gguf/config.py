"""The config.json that a GGUF file was made from, as far as the file tells."""

from collections.abc import Callable
from typing import Any

from headrace.errors import LoadError
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.rope import plain_rope, rope_parameters
from headrace.model.gguf.settings import Count, Factor, GgufSettings, Size

Config = dict[str, Any]

# Settings that no family reads, and the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "expert_gating_func": (1,),
    "expert_weights_scale": (0, 1),
    "hidden_activation": (),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_NEUTRAL_IN_FULL: dict[str, tuple[object, ...]] = {
    # For a Granite, this says whether there is a rope at all.
    "granite.rope.scaling.finetuned": (True,),
    "granitemoe.rope.scaling.finetuned": (True,),
    "lfm2.attention.sliding_window": (0,),
    # Such weights are rotated, and expect their inputs to be.
    "prism.hadamard.version": (),
}


def config_of(file: GgufFile) -> Config:
    architecture = file.architecture
    if (kind := file.get("general.type", str, "model")) != "model":
        raise LoadError(f"{file.path} holds no model: its general.type is {kind!r:.60}")
    if architecture not in _ARCHITECTURES:
        raise LoadError(
            f"{file.path} has the architecture {architecture!r:.60}: serve the model's "
            f"safetensors, or a GGUF file of {', '.join(sorted(_ARCHITECTURES))}"
        )
    neutral = {f"{architecture}.{key}": values for key, values in _NEUTRAL.items()}
    for key, values in (neutral | _NEUTRAL_IN_FULL).items():
        if key in file.metadata and (value := file.metadata[key]) not in values:
            raise LoadError(f"{file.path}: {key} is {value!r:.60}, which is not implemented")
    settings = GgufSettings(file)
    common = _common(settings)
    return common | _ARCHITECTURES[architecture](settings, common)


def _common(settings: GgufSettings) -> Config:
    file = settings.file
    hidden, heads = settings("embedding_length", Size), settings("attention.head_count", Count)
    head_dim = settings("attention.key_length", Count, hidden // max(heads, 1))
    return {
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.by_layer("feed_forward_length", Size, 1)[0],
        "num_hidden_layers": settings.layers,
        "mtp_num_hidden_layers": settings.draft_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(_kv_heads(settings)),
        "head_dim": head_dim,
        "max_position_embeddings": settings("context_length", Size),
        "rms_norm_eps": settings("attention.layer_norm_rms_epsilon", Factor),
        "rope_parameters": rope_parameters(settings, head_dim),
        "attention_bias": settings.has("attn_output.bias"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # Also for a file in float16, in which the activations of some of these models overflow.
        "dtype": "bfloat16",
        # A family's defaults may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _kv_heads(settings: GgufSettings) -> list[int]:
    heads = settings("attention.head_count", Count)
    return settings.by_layer("attention.head_count_kv", Count, heads)


def _experts(settings: GgufSettings, count: str, chosen: str = "num_experts_per_tok") -> Config:
    return {count: settings("expert_count", Count), chosen: settings("expert_used_count", Count)}


def _layer_types(others: list[bool], other: str) -> list[str]:
    return [other if is_other else "full_attention" for is_other in others]


def _all_but_every(settings: GgufSettings, period: int) -> list[bool]:
    return [(index + 1) % period > 0 for index in range(settings.layers)]


def _windows(settings: GgufSettings, period: int) -> Config:
    """Unless the file says otherwise, every `period`th layer has no window."""
    key, window = "attention.sliding_window_pattern", settings("attention.sliding_window", Size, 0)
    if isinstance(pattern := settings(key, Count | list[bool], period), list):
        slides = settings.by_layer(key, bool)
    else:
        slides = _all_but_every(settings, pattern or settings.layers + 1)
    slides = [is_sliding and window > 0 for is_sliding in slides]
    return {"sliding_window": window, "layer_types": _layer_types(slides, "sliding_attention")}


def _llama(settings: GgufSettings, common: Config) -> Config:
    """Mistral and Mixtral are converted to this too, and lose any window."""
    if settings("expert_count", Count, 0):
        return {"model_type": "mixtral"} | _experts(settings, "num_local_experts")
    return {"model_type": "llama", "mlp_bias": settings.has("ffn_down.bias")}


def _mistral3(settings: GgufSettings, common: Config) -> Config:
    if not (growth := settings("attention.temperature_scale", Factor, 0)):
        return {"model_type": "mistral", "sliding_window": None}
    rope = common["rope_parameters"] | {"llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _smollm3(settings: GgufSettings, common: Config) -> Config:
    has_rope = settings.by_layer("attention.rope_pattern", bool, _all_but_every(settings, 4))
    return {
        "model_type": "smollm3",
        "mlp_bias": settings.has("ffn_down.bias"),
        "no_rope_layers": list(map(int, has_rope)),
    }


def _granite(settings: GgufSettings, common: Config) -> Config:
    head_dim = max(common["head_dim"], 1)
    multipliers = {
        "embedding_multiplier": settings("embedding_scale", Factor, 1.0),
        "residual_multiplier": settings("residual_scale", Factor, 1.0),
        "attention_multiplier": settings("attention.scale", Factor, head_dim**-0.5),
        "logits_scaling": settings("logit_scale", Factor, 1.0),
    }
    if settings("expert_count", Count, 0):
        return multipliers | {"model_type": "granitemoe"} | _experts(settings, "num_local_experts")
    return multipliers | {"model_type": "granite", "mlp_bias": settings.has("ffn_down.bias")}


def _qwen(settings: GgufSettings, common: Config) -> Config:
    return {"model_type": settings.file.architecture}


def _qwen3_moe(settings: GgufSettings, common: Config) -> Config:
    return _experts(settings, "num_experts") | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": settings("expert_feed_forward_length", Size),
        "norm_topk_prob": settings("expert_weights_norm", bool, True),
    }


def _qwen3_5(settings: GgufSettings, common: Config) -> Config:
    usual = _all_but_every(settings, settings("full_attention_interval", Count, 4) or 1)
    recurrent = settings.by_layer("attention.recurrent_layers", bool, usual)
    value_heads = settings("ssm.time_step_rank", Count)
    return {
        "model_type": "qwen3_5_text",
        # Or else transformers would turn a quarter of each head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
        "layer_types": _layer_types(recurrent, "linear_attention"),
        "linear_conv_kernel_dim": settings("ssm.conv_kernel", Count),
        "linear_num_key_heads": settings("ssm.group_count", Count),
        "linear_key_head_dim": settings("ssm.state_size", Count),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": settings("ssm.inner_size", Size) // max(value_heads, 1),
    }


def _qwen3_5_moe(settings: GgufSettings, common: Config) -> Config:
    return {
        **_qwen3_5(settings, common),
        **_experts(settings, "num_experts"),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": settings("expert_feed_forward_length", Size),
        "shared_expert_intermediate_size": settings("expert_shared_feed_forward_length", Size),
    }


def _query_scalar(common: Config, layers_of_27b: int) -> int:
    """The file does not hold it. It is the size of a head in all but the largest Gemma."""
    is_27b = common["num_hidden_layers"] == layers_of_27b
    share = common["hidden_size"] // max(common["num_attention_heads"], 1)
    return int(share if is_27b else common["head_dim"])


def _gemma2(settings: GgufSettings, common: Config) -> Config:
    return _windows(settings, 2) | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(common, 46),
        "attn_logit_softcapping": settings("attn_logit_softcapping", Factor),
        "final_logit_softcapping": settings("final_logit_softcapping", Factor),
    }


def _later_gemma(settings: GgufSettings, common: Config) -> Config:
    return _windows(settings, 6) | {
        "final_logit_softcapping": settings("final_logit_softcapping", Factor, None),
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": plain_rope(settings("rope.freq_base_swa", Factor, 10_000.0)),
        },
    }


def _gemma3(settings: GgufSettings, common: Config) -> Config:
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": _query_scalar(common, 62)}
    return _later_gemma(settings, common) | own


def _gemma4(settings: GgufSettings, common: Config) -> Config:
    config = _later_gemma(settings, common)
    kinds = config["layer_types"]
    kv_heads = dict(zip(kinds, _kv_heads(settings), strict=True))
    widths = settings.by_layer("feed_forward_length", Size)
    first_full = f"blk.{kinds.index('full_attention') if 'full_attention' in kinds else 0}"
    has_values = any(
        f"{first_full}.attn_{kind}.weight" in settings.file.tensors for kind in ("v", "qkv")
    )
    if settings.has("ffn_gate_inp.weight"):
        config |= _experts(settings, "num_experts", "top_k_experts") | {
            "enable_moe_block": True,
            "moe_intermediate_size": settings("expert_feed_forward_length", Size),
        }
    return config | {
        "model_type": "gemma4_text",
        "head_dim": settings("attention.key_length_swa", Count),
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads.get("sliding_attention", common["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": settings("attention.shared_kv_layers", Count, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": settings("embedding_length_per_layer_input", Size, 0),
        "vocab_size_per_layer_input": common["vocab_size"],
    }


def _phi3(settings: GgufSettings, common: Config) -> Config:
    context = common["max_position_embeddings"]
    original = settings("rope.scaling.original_context_length", Size, context)
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": original,
        "sliding_window": settings("attention.sliding_window", Size, 0) or None,
    }


def _gpt_oss(settings: GgufSettings, common: Config) -> Config:
    return {
        **_windows(settings, 2),
        **_experts(settings, "num_local_experts"),
        "model_type": "gpt_oss",
        "swiglu_limit": 7.0,  # The file does not hold it, and both models have this one.
    }


def _lfm2(settings: GgufSettings, common: Config) -> Config:
    return {
        "model_type": "lfm2",
        "layer_types": _layer_types([heads == 0 for heads in _kv_heads(settings)], "conv"),
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": settings("shortconv.l_cache", Count),
        "conv_bias": settings.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


_ARCHITECTURES: dict[str, Callable[[GgufSettings, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
}

"""Tiny models with random weights, saved as transformers saves real ones."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GptOssConfig

from tests.support.tokenizers import save_tokenizer, sentencepiece_backend

TINY = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_CHOOSING = {"num_experts_per_tok": 2}
_GEMMA = _WINDOWS | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.15,
    "logits_scaling": 6.0,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}

# What each family needs beyond TINY to be as small, and to show its features in a short prompt.
FAMILY_SETTINGS = {
    "ministral": _WINDOWS,
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 64.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        }
    },
    "mixtral": _CHOOSING | {"num_local_experts": 4, "sliding_window": 20},
    "qwen3_moe": _CHOOSING | {"num_experts": 5, "moe_intermediate_size": 24},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | _CHOOSING
    | {"num_experts": 5, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": TINY["vocab_size"],
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.75, "sliding_window": 20},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "smollm3": {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "gpt_oss": _WINDOWS
    | _CHOOSING
    | {"num_local_experts": 4, "swiglu_limit": 2.0, "max_position_embeddings": 131_072},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 8,
        "conv_bias": True,
        "norm_eps": 0.1,
    },
}


def _heed_swiglu_limit():
    """transformers 5.17 clamps at 7 whatever the config says, and tiny models never get there."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    build = GptOssExperts.__init__

    def build_and_heed(experts, config):
        build(experts, config)
        experts.limit = getattr(config, "swiglu_limit", experts.limit)

    GptOssExperts.__init__ = build_and_heed


if not hasattr(GptOssConfig, "swiglu_limit"):
    _heed_swiglu_limit()


def tiny_settings(family):
    return copy.deepcopy(TINY | FAMILY_SETTINGS.get(family, {}))


def random_model(family="llama", **settings):
    config = AutoConfig.for_model(family, **tiny_settings(family) | settings)
    return randomized(AutoModelForCausalLM.from_config(config))


@torch.no_grad()
def randomized(model):
    """A float32 model whose weights bfloat16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    scalars = [(name, value) for name, value in model.named_buffers() if "layer_scalar" in name]
    # transformers starts biases at 0 and norms at 1, where leaving them out would not show.
    for name, weight in (*model.named_parameters(), *scalars):
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name or "scal" in name:
            noise = float(weight.mean().round()) + 0.3 * noise
        elif name.endswith("A_log"):
            noise -= 2  # Some heads remember for a few tokens, and some for the whole prompt.
        elif weight.ndim > 1 and "bias" not in name:
            noise *= 1.5 * weight.shape[-1] ** -0.5
        elif "sinks" not in name:
            noise *= 0.3
        weight.copy_(noise.bfloat16())
    return model.eval()


def save_model(folder, model, **save_options):
    """With a tokenizer that is a little smaller than the model's vocabulary."""
    model.save_pretrained(folder, **save_options)
    return save_tokenizer(folder, sentencepiece_backend())

"""A model's config.json, reduced to what the decoder implements. The rest is refused by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.checks import checked
from headrace.errors import LoadError
from headrace.model.files import read_json, refuse_settings

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "partial_rotary_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("truncate", "finetuned"),
}

# Settings that change a model's outputs, and the values at which they leave them alone.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "auto_map": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "no_rope_layers": (),
    "alibi": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "per_layer_config": ({},),
}
# transformers ignores these in these families, against the config's evident intent.
_NEUTRAL_IN_FAMILY: dict[str, dict[str, tuple[object, ...]]] = {
    "llama": {"sliding_window": (), "layer_types": ()},
    "mistral": {"layer_types": (), "attention_bias": (False,), "mlp_bias": (False,)},
    "qwen2": {"mlp_bias": (False,)},
    "qwen3": {"mlp_bias": (False,)},
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]
    """For each layer, how many tokens a query sees, itself included. 0 is all of them."""
    max_positions: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype: torch.dtype

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def parameters(self) -> int:
        """Of the matrices, and at least: a checkpoint may store a head that is called tied."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        tables = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + tables)


def read_config(folder: Path, context_length: int | None = None) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise LoadError(f"{path}: model_type is {family!r}; use one of {', '.join(FAMILIES)}")
    refuse_settings(path, raw, _NEUTRAL | _NEUTRAL_IN_FAMILY[family])
    try:
        config = _reduce(path, AutoConfig.for_model(**_with_one_rope(raw)), context_length)
    except LoadError:
        raise
    except Exception as error:  # transformers' checks raise many unrelated types.
        raise LoadError(f"{path} is not valid: {' '.join(str(error).split())}") from error
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_dim")
    for name in (*sizes, "layers", "max_positions"):
        if getattr(config, name) < 1:
            raise LoadError(f"{path} is not valid: {name} must be positive")
    if config.heads % config.kv_heads:
        raise LoadError(f"{path}: num_attention_heads must be a multiple of num_key_value_heads")
    if config.head_dim % 2:
        raise LoadError(f"{path}: head_dim must be even")
    return config


def _with_one_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """Model cards say to add `rope_scaling`. In a newer file, that must not drop `rope_theta`."""
    rope, added = (
        dict(checked(name, raw.get(name) or {}, dict[str, Any]))
        for name in ("rope_parameters", "rope_scaling")
    )
    if "type" in added:
        rope["rope_type"] = added["type"]
    rest = {name: value for name, value in raw.items() if name != "rope_scaling"}
    return rest | {"rope_parameters": rope | added}


def _reduce(path: Path, config: Any, context_length: int | None) -> ModelConfig:
    family, rope = config.model_type, config.rope_parameters
    for architecture in config.architectures or ():
        if not architecture.endswith("ForCausalLM"):
            raise LoadError(f"{path}: architectures names {architecture}, not a causal model")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(path, config, head_dim)

    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        max_positions = max(max_positions, stretched)
    if context_length and context_length > max_positions:
        raise LoadError(f"context_length is {context_length}, past the model's {max_positions}")

    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(path, config),
        max_positions=context_length or max_positions,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_scale=scale,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        dtype=config.dtype or torch.float32,
    )


def _rope(path: Path, config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    """The frequencies, and the scale of the cosines and sines."""
    rope = config.rope_parameters
    refuse_settings(path, rope, {"rope_type": ROPE_TYPES, "partial_rotary_factor": (1,)})
    refuse_settings(path, rope, {name: () for name in rope if name not in _ROPE_KEYS})
    if rope["rope_type"] == "default":
        refuse_settings(path, rope, {"factor": (1,)})
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    if not frequencies.isfinite().all():
        raise LoadError(f"{path} is not valid: rope_theta and factor must be positive")
    # transformers ignores attn_factor, with which YaRN's own code multiplies the scale.
    return tuple(frequencies.tolist()), scale * (rope.get("attn_factor") or 1)


def _windows(path: Path, config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    if window < 0:
        raise LoadError(f"{path} is not valid: sliding_window must be positive")
    windows = {"full_attention": 0, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        refuse_settings(path, {"layer_types": kind}, {"layer_types": tuple(windows)})
    return tuple(windows[kind] for kind in kinds)

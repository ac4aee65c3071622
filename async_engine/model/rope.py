"""Rotary position settings, turned into frequencies."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.model.description import Rope

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("partial_rotary_factor", "truncate", "finetuned", "max_position_embeddings"),
}
"""Any other key may ask for something that is not implemented."""


def parameters_by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    """None stands for all types."""
    parameters: dict[Any, Any] = config.rope_parameters
    return {None: parameters} if "rope_type" in parameters else parameters


def context_lengths(config: Any) -> tuple[int, int]:
    """The context that a model gets by default, and the longest that it may be given."""
    default = longest = config.max_position_embeddings
    for rope in parameters_by_layer_type(config).values():
        original: Any = rope.get("original_max_position_embeddings")
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            default = longest = max(longest, int(rope["factor"] * original))
        elif rope["rope_type"] == "longrope":
            default = min(default, original)
    return default, longest


def make_rope(config: Any, layer_type: str | None, head_dim: int, context_length: int) -> Rope:
    """longrope's factors follow from `context_length`, so no token depends on a later one."""
    rope = parameters_by_layer_type(config)[layer_type]
    kind, turned = rope["rope_type"], int(head_dim * (rope.get("partial_rotary_factor") or 1))
    if kind in ("default", "proportional"):
        # A proportional rope spans the whole head, and its slowest pairs stand still.
        width = head_dim if kind == "proportional" else turned
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        frequencies, scale = 1 / rope["rope_theta"] ** exponents / (rope.get("factor") or 1), 1.0
        frequencies[turned // 2 :] = 0
    else:
        make: Any = ROPE_INIT_FUNCTIONS[kind]
        frequencies, scale = make(config, seq_len=context_length, layer_type=layer_type)
    if not frequencies.isfinite().all():
        raise ValueError("rope_theta and factor must be positive")
    if not 0 < 2 * len(frequencies) <= head_dim:
        raise ValueError("partial_rotary_factor must be above 0 and at most 1")
    # transformers ignores attn_factor, with which YaRN's own code multiplies the scale.
    return Rope(tuple(frequencies.tolist()), float(scale * (rope.get("attn_factor") or 1)))

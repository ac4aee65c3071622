"""The families that run on headrace's own kernels, by their `model_type`."""

from headrace.model.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from headrace.model.families.parts import Family

FAMILIES: dict[str, Family] = {
    name: family
    for module in (
        *(llama, mistral, qwen, qwen3_5, gemma, gemma4),
        *(phi3, granite, smollm3, gpt_oss, lfm2),
    )
    for name, family in module.FAMILIES.items()
}

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Checkpoints that hold a text model, and its type where their `text_config` names none."""

"""From a config.json to its model's description. What is not implemented is refused by name."""

import dataclasses
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from headrace.checks import checked
from headrace.errors import LoadError
from headrace.model.description import Model
from headrace.model.families import FAMILIES, MULTIMODAL
from headrace.model.families.parts import Family, Parts
from headrace.model.files import NotImplementedHere, read_json, refuse_settings
from headrace.model.formats import read_format
from headrace.model.rope import ROPE_KEYS, ROPE_TYPES, context_lengths, parameters_by_layer_type
from headrace.model.stored import Matrix

# Settings that change a model's outputs, and the values at which they leave a Llama alone.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "no_rope_layers": (),
    "alibi": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "per_layer_config": ({},),
}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
# What a multimodal checkpoint holds beside its text model.
_OTHER_MODALITIES = tuple(
    f"{root}{part}."
    for root in ("", "model.")
    for part in (
        *("vision_tower", "visual", "multi_modal_projector"),
        *("embed_vision", "audio_tower", "embed_audio"),
    )
)


def read_config(folder: Path, context_length: int | None = None) -> Model:
    path = folder / "config.json"
    return describe(path, read_json(path), context_length)


def describe(path: Path, raw: dict[str, Any], context_length: int | None) -> Model:
    """`raw` has the settings of a config.json, and `path` is the file that errors name."""
    try:
        return _describe(path, raw, context_length)
    except LoadError:
        raise
    except Exception as error:  # transformers' checks raise many unrelated types.
        raise NotImplementedHere(f"{path} is not valid: {' '.join(str(error).split())}") from error


def _describe(path: Path, raw: dict[str, Any], context_length: int | None) -> Model:
    read_format(path, raw)
    is_multimodal = raw.get("model_type") in MULTIMODAL
    text = raw
    if is_multimodal:
        text = {"model_type": MULTIMODAL[raw["model_type"]]} | (raw.get("text_config") or {})
    family = _family(path, text)
    text = _as_transformers_needs(text)
    whole = AutoConfig.for_model(**(raw | {"text_config": text} if is_multimodal else text))
    endings = ("ForCausalLM", "ForConditionalGeneration") if is_multimodal else "ForCausalLM"
    for architecture in whole.architectures or ():
        if not architecture.endswith(endings):
            raise NotImplementedHere(
                f"{path}: architectures names {architecture}, not a causal model"
            )
    config: Any = whole.get_text_config() if is_multimodal else whole
    config.dtype = config.dtype or whole.dtype
    config.tie_word_embeddings |= getattr(whole, "tie_word_embeddings", False)
    _refuse_ropes(path, config, family)
    default, longest = context_lengths(config)
    if context_length and context_length > longest:
        raise LoadError(f"context_length is {context_length}, past the model's {longest}")

    model = family.describe(Parts(config, context_length or default))
    for matrix in model.parts(Matrix):
        if min(matrix.experts, matrix.outputs, matrix.inputs) < 1:
            raise ValueError(f"it gives {matrix.parts[0].name} no size")
    if not model.caches:
        raise ValueError("layer_types has no layer of attention")
    return dataclasses.replace(model, unused=model.unused + _OTHER_MODALITIES * is_multimodal)


def _family(path: Path, text: dict[str, Any]) -> Family:
    name = str(text.get("model_type"))
    if name not in FAMILIES:
        raise NotImplementedHere(f"{path}: model_type is {name!r}, which has no kernels here")
    family = FAMILIES[name]
    neutral = {key: values for key, values in _NEUTRAL.items() if key not in family.implements}
    refuse_settings(path, text, neutral | dict(family.only))
    for size in _SIZES:
        if isinstance(text.get(size), int) and text[size] < 1:
            raise ValueError(f"{size} must be positive")
    return family


def _as_transformers_needs(text: dict[str, Any]) -> dict[str, Any]:
    rope, added = (
        dict(checked(name, text.get(name) or {}, dict[str, Any]))
        for name in ("rope_parameters", "rope_scaling")
    )
    text = {name: value for name, value in text.items() if name != "rope_scaling"}
    if "type" in added:
        added.setdefault("rope_type", added["type"])
    # Model cards say to add `rope_scaling`. In a newer file, that must not drop `rope_theta`.
    if rope and "full_attention" not in rope:
        text["rope_parameters"] = rope | added
    elif added:
        text["rope_scaling"] = added
    # Ministral 8B calls itself a Mistral, whose layers all have one window.
    if text.get("model_type") == "mistral" and text.get("layer_types"):
        text["model_type"] = "ministral"
    return text


def _refuse_ropes(path: Path, config: Any, family: Family) -> None:
    for rope in parameters_by_layer_type(config).values():
        supported: dict[str, tuple[object, ...]] = {key: () for key in rope if key not in ROPE_KEYS}
        supported |= {"rope_type": ROPE_TYPES, "partial_rotary_factor": (1,)}
        if rope["rope_type"] == "default":
            supported["factor"] = (1,)
        refuse_settings(
            path, rope, {k: v for k, v in supported.items() if k not in family.implements}
        )

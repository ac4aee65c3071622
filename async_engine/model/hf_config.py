"""The config of an architecture that runs through transformers' own code."""

from pathlib import Path
from typing import Any

import torch
import transformers

from headrace.errors import LoadError
from headrace.model.checkpoint import holds_codes
from headrace.model.files import read_json, refuse_settings
from headrace.model.formats import read_format
from headrace.model.plain_utf8 import in_plain_utf8


class HfConfig:
    def __init__(self, folder: Path, context_length: int | None) -> None:
        self.folder = folder
        path = folder / "config.json"
        raw = read_json(path)
        self.family = raw.get("model_type")
        # transformers would widen them, or take their codes for the weights themselves.
        if read_format(path, raw) or holds_codes(folder):
            raise self.refusal("quantized weights are read only for headrace's own kernels")
        refuse_settings(path, raw, {"is_encoder_decoder": (False,)})
        try:
            with in_plain_utf8(folder, [path.name]) as plain:
                self.whole = transformers.AutoConfig.from_pretrained(plain, trust_remote_code=False)
            if type(self.whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise ValueError("it is not a causal language model")
            text = self.whole.get_text_config()
            self.vocab_size: int = text.vocab_size
            self.dtype: torch.dtype | None = self.whole.dtype or text.dtype
            positions = _steady_positions(text)
        except Exception as error:  # transformers' checks raise many unrelated types.
            raise self.refusal(f"transformers cannot use {path}", error) from error
        if context_length and context_length > positions:
            raise LoadError(f"context_length is {context_length}, past the model's {positions}")
        self.max_positions = context_length or positions

    def refusal(self, reason: str, cause: Exception | None = None) -> LoadError:
        detail = f" ({' '.join(str(cause).split()):.200})" if cause else ""
        return LoadError(f"model_type {self.family!r} cannot be served: {reason}{detail}")


def _steady_positions(config: Any) -> int:
    """The context, up to where the code would go by the batch's length. No probe sees so far."""
    rope = getattr(config, "rope_parameters", None) or {}
    # One set of parameters, or one for each type of layer.
    sets = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    if switching := [each for each in sets if each.get("rope_type") == "longrope"]:
        return min(int(each["original_max_position_embeddings"]) for each in switching)
    if getattr(config, "attn_temperature_tuning", False):
        return int(min(config.max_position_embeddings, config.floor_scale - 1))
    return int(config.max_position_embeddings)

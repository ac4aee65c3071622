"""Undoes what the converter did to a checkpoint's tensors. Names here are the checkpoint's."""

from typing import Any

import torch
from torch import Tensor

_PAIRED_ROPE = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_SHIFTED_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")


class ConverterChanges:
    def __init__(self, architecture: str, config: dict[str, Any]) -> None:
        self._architecture, self._config = architecture, config

    def row_places(self, name: str, rows: int) -> Tensor | None:
        """Where the file has each of the checkpoint's rows, if they have moved."""
        if self._architecture in _PAIRED_ROPE and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp turns neighbouring columns of a head, and transformers its two halves.
            return torch.arange(rows).view(-1, self._config["head_dim"] // 2, 2).mT.flatten()
        match name.partition(".linear_attn.")[2].partition(".")[0]:
            case "in_proj_qkv" | "in_proj_z" | "conv1d":
                values = self._value_places(self._config["linear_value_head_dim"])
            case "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias":
                values = self._value_places(1)
            case _:
                return None
        if values is None:
            return None
        # Any queries and keys come first, and have not moved.
        return torch.cat([torch.arange(rows - len(values)), values + rows - len(values)])

    def column_places(self, name: str) -> Tensor | None:
        if not name.endswith(".linear_attn.out_proj.weight"):
            return None
        return self._value_places(self._config["linear_value_head_dim"])

    def original_values(self, name: str, values: Tensor) -> Tensor:
        if name.endswith(".A_log"):
            return values.neg().log()
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        return values - 1 if is_norm and self._architecture in _SHIFTED_NORMS else values

    def _value_places(self, width: int) -> Tensor | None:
        """The file has each key head's first value head, then each one's second, and so on."""
        keys, values = (self._config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        if keys == values:
            return None
        return torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()

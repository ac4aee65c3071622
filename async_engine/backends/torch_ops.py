"""The decoder's ops in plain torch. The fast kernels are tested against these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.model.config import ModelConfig
from headrace.scheduling.step import FED_BACK, Span, Step


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class TorchPlacer:
    dtype: torch.dtype
    device: torch.device

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> Linear:
        return Linear(self.vector(weight), None if bias is None else self.vector(bias))


def kv_shape(config: ModelConfig, blocks: int) -> tuple[int, ...]:
    """[layer, keys or values, place, KV head, dimension]. A block is 16 neighbouring places."""
    return config.layers, 2, blocks * BLOCK_SIZE, config.kv_heads, config.head_dim


class TorchOps:
    def __init__(self, config: ModelConfig, kv: Tensor, step: Step, last_tokens: Tensor) -> None:
        self._config = config
        self._kv = kv
        self._step = step
        self._tokens = [
            int(last_tokens[span.slot]) if token == FED_BACK else token
            for span in step.spans
            for token in span.token_ids
        ]
        self._positions = [span.start + torch.arange(len(span.token_ids)) for span in step.spans]
        self._places = [_places(span) for span in step.spans]

    def embed(self, table: Linear) -> Tensor:
        return table.weight[self._tokens]

    def rotations(self) -> Tensor:
        frequencies = torch.tensor(self._config.rope_frequencies, dtype=torch.float32)
        angles = torch.cat(self._positions)[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1) * self._config.rope_scale

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            residual += update
        return self._norm(residual, weight).to(residual.dtype)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, *matrix)

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        gates, values = self.linear(x, matrix).chunk(2, dim=1)
        return functional.silu(gates) * values

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: Tensor | None, layer: int
    ) -> None:
        queries, keys, values = self._split(qkv)
        cos, sin = rotations[:, None].chunk(2, dim=2)
        for which, heads in enumerate((queries, keys)):
            normed = heads if norms is None else self._norm(heads, norms.view(2, -1)[which])
            low, high = normed.chunk(2, dim=2)
            heads.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2))
        new = torch.cat([all_[at] for all_, at in zip(self._places, self._positions, strict=True)])
        self._kv[layer, 0, new], self._kv[layer, 1, new] = keys, values

    def attention(self, qkv: Tensor, layer: int) -> Tensor:
        window = self._config.windows[layer] or self._config.max_positions
        by_span: Sequence[Tensor] = self._split(qkv)[0].split([len(p) for p in self._positions])
        outputs = []
        for queries, positions, places in zip(by_span, self._positions, self._places, strict=True):
            distance = positions[:, None] - torch.arange(len(places))
            keys, values = self._kv[layer, :, places].transpose(1, 2).float()
            attended = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None].float(),
                keys[None],
                values[None],
                attn_mask=(distance >= 0) & (distance < window),
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).to(qkv.dtype)

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x[list(self._step.logit_tokens)]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(
            x.float(), weight.shape, weight.float(), self._config.norm_epsilon
        )

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        config = self._config
        heads = torch.unflatten(qkv, 1, (-1, config.head_dim))
        return heads.split_with_sizes((config.heads, config.kv_heads, config.kv_heads), dim=1)


def _places(span: Span) -> Tensor:
    """Where in the cache each of the sequence's tokens lies, up to the span's end."""
    places = torch.tensor(span.blocks)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
    return places.flatten()[: span.start + len(span.token_ids)]

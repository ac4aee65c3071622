"""The decoder's ops as launches. None waits, and none reads a device value on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from headrace.backends.cuda import row_kernels
from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import FUSED, Batch
from headrace.backends.torch_ops import Linear
from headrace.model.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Resident:
    """What stays on the device from step to step, at addresses that graphs remember."""

    config: ModelConfig
    attention: PagedAttention
    frequencies: Tensor
    kv: Tensor
    tables: Tensor
    last_tokens: Tensor
    head: Linear
    logits: Tensor


class CudaOps:
    def __init__(self, resident: Resident, batch: Batch) -> None:
        self._resident = resident
        self._config = resident.config
        self._batch = batch

    def embed(self, table: Linear) -> Tensor:
        tokens, width = self._batch.tokens, self._config.hidden_size
        embedded = table.weight.new_empty(len(tokens), width)
        row_kernels.embed[len(tokens),](
            tokens, self._resident.last_tokens, table.weight, embedded, **_whole_row(width)
        )
        return embedded

    def rotations(self) -> Tensor:
        tokens, frequencies = self._batch.tokens, self._resident.frequencies
        half, scale = len(frequencies), float(self._config.rope_scale)
        rotations = frequencies.new_empty(len(tokens), 2 * half)
        row_kernels.make_rotations[len(tokens),](
            tokens, frequencies, rotations, scale, half, next_power_of_2(half), num_warps=2, **FUSED
        )
        return rotations

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        normed, epsilon = torch.empty_like(residual), float(self._config.norm_epsilon)
        row_kernels.add_norm[len(residual),](
            residual, update, weight, normed, epsilon, **_whole_row(len(weight))
        )
        return normed

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        if matrix is self._resident.head:
            # Into one buffer, or each graph would keep logits of its own.
            return torch.mm(x, matrix.weight.T, out=self._resident.logits[: len(x)])
        return functional.linear(x, *matrix)

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        width = self._config.intermediate_size
        gated = x.new_empty(len(x), width)
        row_kernels.gate[len(x), cdiv(width, row_kernels.GATE_TILE.value)](
            self.linear(x, matrix), gated, width, **FUSED
        )
        return gated

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: Tensor | None, layer: int
    ) -> None:
        config, kv, tables = self._config, self._resident.kv, self._resident.tables
        group, half = config.heads // config.kv_heads, config.head_dim // 2
        row_kernels.rope_and_store[len(qkv), config.kv_heads](
            self._batch.tokens,
            tables,
            tables.stride(0),
            qkv,
            rotations,
            norms,
            kv[layer, 0],
            kv[layer, 1],
            float(config.norm_epsilon),
            config.kv_heads,
            group,
            half,
            next_power_of_2(group + 1),
            next_power_of_2(half),
            num_warps=1,
            **FUSED,
        )

    def attention(self, qkv: Tensor, layer: int) -> Tensor:
        resident = self._resident
        return resident.attention(self._batch, resident.tables, qkv, resident.kv, layer)

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        rows = self._batch.logit_rows
        return x if rows is None else x.index_select(0, rows)


def _whole_row(width: int) -> dict[str, int]:
    """Arguments for a kernel whose program holds a row, at about eight elements a thread."""
    block = next_power_of_2(width)
    return {"width": width, "block": block, "num_warps": min(16, max(1, block // 256))} | FUSED

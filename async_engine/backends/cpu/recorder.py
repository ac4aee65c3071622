"""The decoder's ops, written down once for the library to replay at every step."""

from typing import Any

import torch
from torch import Tensor

from headrace.backends.cpu.library import Buffer, Op, OpKind
from headrace.backends.cpu.packing import BAND, PANEL, PackedMatrix, round_up, untouched_zeros
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.model.description import Model
from headrace.scheduling.scheduler import Capacity


def kv_block_bytes(config: Model) -> int:
    head_bytes = BLOCK_SIZE * round_up(config.head_dim, BAND) * torch.bfloat16.itemsize
    return config.layers * config.kv_heads * 2 * head_bytes


class Recorder:
    def __init__(self, config: Model, capacity: Capacity) -> None:
        self.program: list[Op] = []
        self.tensors: list[Tensor] = []
        """Everything that the program points to."""
        self._config = config
        self._capacity = capacity
        self._kv = untouched_zeros(capacity.blocks * kv_block_bytes(config)).view(config.layers, -1)
        self._buffers: dict[tuple[OpKind, int], Buffer] = {}
        self._logit_rows_only = False

    def embed(self, table: PackedMatrix) -> Buffer:
        return self._record(OpKind.EMBED, table.inputs, matrix=table.words, scales=table.scales)

    def rotations(self) -> Buffer:
        config = self._config
        frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float32)
        return self._record(
            OpKind.ROTATIONS, config.head_dim, vector=frequencies, scalar=config.rope_scale
        )

    def add_norm(self, residual: Buffer, update: Buffer | None, weight: Tensor) -> Buffer:
        return self._record(
            OpKind.ADD_NORM,
            residual.width,
            input=update,
            extra=residual,
            vector=weight,
            scalar=self._config.norm_epsilon,
        )

    def linear(self, x: Buffer, matrix: PackedMatrix, kind: OpKind = OpKind.LINEAR) -> Buffer:
        if matrix.scales is not None:
            x = self._record(OpKind.QUANTIZE, x.width, input=x)
        return self._record(
            kind,
            matrix.outputs,
            input=x,
            matrix=matrix.words,
            scales=matrix.scales,
            vector=matrix.bias,
        )

    def gated_linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self.linear(x, matrix, OpKind.GATED_LINEAR)

    def rope_and_store(
        self, qkv: Buffer, rotations: Buffer, norms: Tensor | None, layer: int
    ) -> None:
        self._append(
            OpKind.ROPE_AND_STORE,
            input=qkv,
            extra=rotations,
            vector=norms,
            kv=self._kv[layer],
            scalar=self._config.norm_epsilon,
        )

    def attention(self, qkv: Buffer, layer: int) -> Buffer:
        config = self._config
        return self._record(
            OpKind.ATTENTION,
            config.heads * config.head_dim,
            input=qkv,
            kv=self._kv[layer],
            window=min(config.windows[layer], config.max_positions),
            scalar=config.head_dim**-0.5,
        )

    def keep_logit_rows(self, x: Buffer) -> Buffer:
        self._logit_rows_only = True
        self._append(OpKind.KEEP_LOGIT_ROWS, input=x)
        return x

    def _record(self, kind: OpKind, width: int, **operands: Any) -> Buffer:
        # The decoder is done with an op's output before it asks for the next of its kind and width.
        if (kind, width) not in self._buffers:
            # The extra panel keeps rows from all falling into the same cache sets.
            stride = round_up(width, BAND) + PANEL
            memory = untouched_zeros(self._capacity.step_tokens * stride * torch.float32.itemsize)
            self._buffers[kind, width] = Buffer(self._address(memory), width, stride)
        self._append(kind, output=self._buffers[kind, width], **operands)
        return self._buffers[kind, width]

    def _append(self, kind: OpKind, **operands: Any) -> None:
        config = self._config
        fields = {
            name: self._address(value) if isinstance(value, Tensor) else value
            for name, value in operands.items()
            if value is not None
        }
        shape = {"heads": config.heads, "kv_heads": config.kv_heads, "head_dim": config.head_dim}
        self.program.append(
            Op(kind, self._logit_rows_only, blocks=self._capacity.blocks, **shape, **fields)
        )

    def _address(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return tensor.data_ptr()

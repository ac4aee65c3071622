"""The dense decoder, written once over the ops that every back end provides."""

from typing import Protocol, TypeVar

from torch import Tensor

from headrace.model.weights import Weights

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)


class Ops(Protocol[Rows, Matrix_contra]):
    """Ops on one step's activations, which have a row for each token."""

    def embed(self, table: Matrix_contra) -> Rows: ...

    def rotations(self) -> Rows:
        """The cosines, then the sines, for each token's position."""

    def add_norm(self, residual: Rows, update: Rows | None, weight: Tensor) -> Rows:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def linear(self, x: Rows, matrix: Matrix_contra) -> Rows: ...

    def gated_linear(self, x: Rows, matrix: Matrix_contra) -> Rows:
        """The SiLU of the product's first half, times its second half."""

    def rope_and_store(self, qkv: Rows, rotations: Rows, norms: Tensor | None, layer: int) -> None:
        """Norm and rotate queries in place. Do so to keys too, and cache them with the values."""

    def attention(self, qkv: Rows, layer: int) -> Rows: ...

    def keep_logit_rows(self, x: Rows) -> Rows: ...


def forward(weights: Weights[Matrix], ops: Ops[Rows, Matrix]) -> Rows:
    """The logits of the tokens whose logits the step wants."""
    residual, rotations, update = ops.embed(weights.embedding), ops.rotations(), None
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(ops.add_norm(residual, update, layer.attention_norm), layer.qkv)
        ops.rope_and_store(qkv, rotations, layer.qk_norms, index)
        attended = ops.attention(qkv, index)
        if layer is weights.layers[-1]:
            # The cache is complete, so the other rows have nothing more to give.
            attended, residual = ops.keep_logit_rows(attended), ops.keep_logit_rows(residual)
        normed = ops.add_norm(residual, ops.linear(attended, layer.output), layer.mlp_norm)
        update = ops.linear(ops.gated_linear(normed, layer.gate_up), layer.down)
    return ops.linear(ops.add_norm(residual, update, weights.final_norm), weights.head)

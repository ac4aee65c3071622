"""The decoder's weights, each in the form that a back end wants."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from headrace.model.checkpoint import TensorSource
from headrace.model.config import ModelConfig

Matrix = TypeVar("Matrix")
Matrix_co = TypeVar("Matrix_co", covariant=True)


class Placer(Protocol[Matrix_co]):
    """Copies weights to a device."""

    def vector(self, values: Tensor) -> Tensor: ...

    def matrix(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> Matrix_co:
        """`weight` is [outputs, inputs]. If gated, the first half of the outputs are the gates."""


@dataclass(frozen=True, slots=True)
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    qk_norms: Tensor | None
    """The queries' weights, then the keys'."""
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True)
class Weights(Generic[Matrix]):
    embedding: Matrix
    layers: tuple[Layer[Matrix], ...]
    final_norm: Tensor
    head: Matrix


def load_weights(
    config: ModelConfig, source: TensorSource, placer: Placer[Matrix]
) -> Weights[Matrix]:
    shape = config.vocab_size, config.hidden_size
    name = "model.embed_tokens.weight"
    # safetensors keeps one name for a shared tensor, and some tools keep the head's.
    if config.tied_embeddings and name not in source and "lm_head.weight" in source:
        name = "lm_head.weight"
    table = source.read(name, *shape)
    head = embedding = placer.matrix(table, None)
    # As in transformers, a stored head outranks the config's word that the head is tied.
    if not config.tied_embeddings or "lm_head.weight" in source:
        stored = source.read("lm_head.weight", *shape)
        if not torch.equal(stored, table):
            head = placer.matrix(stored, None)
    layers = tuple(_load_layer(config, source, placer, index) for index in range(config.layers))
    final_norm = placer.vector(source.read("model.norm.weight", config.hidden_size))
    source.finish()
    return Weights(embedding, layers, final_norm, head)


def _load_layer(
    config: ModelConfig, source: TensorSource, placer: Placer[Matrix], index: int
) -> Layer[Matrix]:
    def joined(suffix: str, sizes: dict[str, int], *inner: int) -> Tensor:
        names = {f"model.layers.{index}.{name}.{suffix}": size for name, size in sizes.items()}
        parts = [source.read(name, size, *inner) for name, size in names.items()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def vector(sizes: dict[str, int]) -> Tensor:
        return placer.vector(joined("weight", sizes))

    def matrix(outputs: dict[str, int], inputs: int, biased: bool, gated: bool = False) -> Matrix:
        bias = joined("bias", outputs) if biased else None
        return placer.matrix(joined("weight", outputs, inputs), bias, gated=gated)

    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.heads * dim, config.kv_heads * dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    qk_norms = {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    return Layer(
        attention_norm=vector({"input_layernorm": hidden}),
        qkv=matrix(qkv, hidden, config.qkv_bias),
        qk_norms=vector(qk_norms) if config.qk_norm else None,
        output=matrix({"self_attn.o_proj": hidden}, queries, config.output_bias),
        mlp_norm=vector({"post_attention_layernorm": hidden}),
        gate_up=matrix(gate_up, hidden, config.mlp_bias, gated=True),
        down=matrix({"mlp.down_proj": hidden}, inner, config.mlp_bias),
    )

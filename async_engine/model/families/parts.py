"""The parts that most families share, under the names that a Llama's checkpoint gives them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from headrace.model.description import (
    SILU,
    Activation,
    Attention,
    Dense,
    Experts,
    KvCache,
    Layer,
    Mixer,
    Model,
    Norm,
    Rope,
)
from headrace.model.rope import make_rope, parameters_by_layer_type
from headrace.model.stored import Matrix, Stored, linear, vector

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class Family:
    describe: Callable[["Parts"], Model]
    implements: Collection[str] = ()
    """Settings that are refused in other families."""
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Further settings to refuse, unless they have one of these values."""


class Parts:
    """Makes the parts of one model. A family changes their details with `replace`."""

    def __init__(self, config: Any, context_length: int) -> None:
        self.config = config
        """transformers' config of the text model, with its defaults filled in."""
        self.hidden: int = config.hidden_size
        self.indexes = range(config.num_hidden_layers)
        self.epsilon: float = getattr(config, "rms_norm_eps", 0.0)
        self.norm_offset = 0.0
        """Some families store a norm's weights less 1."""
        self._context_length = context_length
        self._make_rope = cache(partial(make_rope, config, context_length=context_length))

    def norm(self, module: str, size: int | None = None) -> Norm:
        return Norm(vector(f"{module}.weight", size or self.hidden, self.norm_offset), self.epsilon)

    def layer_type(self, index: int) -> str:
        types = getattr(self.config, "layer_types", None)
        return str(types[index]) if types else "sliding_attention"

    def attention(
        self,
        index: int,
        bias: bool = False,
        head_norms: bool = False,
        cache: KvCache | None = None,
    ) -> Attention:
        config, at = self.config, f"model.layers.{index}.self_attn"
        heads = config.num_attention_heads
        cache = cache or KvCache(
            config.num_key_value_heads, getattr(config, "head_dim", None) or self.hidden // heads
        )
        if heads % cache.heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if (dim := cache.head_dim) % 2:
            raise ValueError("head_dim must be even")
        queries, keys = heads * dim, cache.heads * dim
        projections = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        return Attention(
            linear(projections, self.hidden, bias),
            linear({f"{at}.o_proj": self.hidden}, queries, bias),
            heads,
            cache,
            scale=dim**-0.5,
            rope=self._rope(index, dim),
            window=self._window(index),
            query_norm=self.norm(f"{at}.q_norm", dim) if head_norms else None,
            key_norm=self.norm(f"{at}.k_norm", dim) if head_norms else None,
        )

    def dense(
        self,
        module: str,
        width: int | None = None,
        bias: bool = False,
        activation: Activation = SILU,
        names: tuple[str, str, str] = PROJECTIONS,
    ) -> Dense:
        width = self.config.intermediate_size if width is None else width
        gate, up, down = (f"{module}.{name}" for name in names)
        gate_up = linear({gate: width, up: width}, self.hidden, bias, gated=True)
        return Dense(gate_up, linear({down: self.hidden}, width, bias), activation)

    def experts(
        self,
        module: str,
        router: str,
        count: int,
        chosen: int,
        width: int,
        names: tuple[str, str, str] = PROJECTIONS,
    ) -> Experts:
        """Stored as two stacks, or as a module for each expert."""
        if not 0 < chosen <= count:
            raise ValueError(f"it has each token choose {chosen} of {count} experts")
        each = [self.dense(f"{module}.{expert}", width, names=names) for expert in range(count)]

        def stacked(name: str, matrices: list[Matrix]) -> Matrix:
            stack = Stored(f"{module}.{name}", (count, matrices[0].rows, matrices[0].inputs))
            apart = tuple(part for matrix in matrices for part in matrix.parts)
            return replace(matrices[0], experts=count, parts=apart, other_parts=(stack,))

        return Experts(
            # A rounded router would choose other experts, and it is tiny.
            replace(linear({router: count}, self.hidden), quantizable=False),
            stacked("gate_up_proj", [expert.gate_up for expert in each]),
            stacked("down_proj", [expert.down for expert in each]),
            chosen,
        )

    def layer(
        self, index: int, mixer: Mixer, dense: Dense | None = None, experts: Experts | None = None
    ) -> Layer:
        """With neither `dense` nor `experts`, it has a Llama's feed-forward."""
        at = f"model.layers.{index}"
        return Layer(
            self.norm(f"{at}.input_layernorm"),
            mixer,
            self.norm(f"{at}.post_attention_layernorm"),
            dense if dense or experts else self.dense(f"{at}.mlp"),
            experts,
        )

    def model(self, layers: Iterable[Layer]) -> Model:
        config = self.config
        table = linear({"model.embed_tokens": config.vocab_size}, self.hidden)
        head = linear({"lm_head": config.vocab_size}, self.hidden)
        tied = config.tie_word_embeddings
        return Model(
            # safetensors keeps one name for a shared tensor, and some tools keep the head's.
            replace(table, other_parts=head.parts if tied else ()),
            tuple(layers),
            self.norm("model.norm"),
            head,
            tied,
            self._context_length,
            config.dtype or torch.float32,
        )

    def _rope(self, index: int, head_dim: int) -> Rope:
        by_type = parameters_by_layer_type(self.config)
        return self._make_rope(None if None in by_type else self.layer_type(index), head_dim)

    def _window(self, index: int) -> int:
        window = getattr(self.config, "sliding_window", None) or 0
        if window < 0:
            raise ValueError("sliding_window must be positive")
        windows = {"full_attention": 0, "sliding_attention": min(window, self._context_length)}
        if (kind := self.layer_type(index)) not in windows:
            raise ValueError(f"layer_types has {kind!r}, which this family does not implement")
        return windows[kind]

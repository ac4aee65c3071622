"""Paged attention behind transformers' attention interface.

The model sees a step as one long sequence with the right positions. Only attention, which is ours,
knows where one request ends and the next begins.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from headrace.scheduling.step import Step

IMPLEMENTATION = "headrace"
# Some of these change nothing in an input as short as the one that a model is checked with.
_REFUSED_ARGUMENTS = ("position_bias", "indices", "block_indices", "sinks")

Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""The model's own rule, of batch, head, query position and key position, for who sees whom."""


class Call(NamedTuple):
    """What a layer asks of attention. The first three are [tokens, heads, dimension]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    visible: Visibility | None
    scale: float
    softcap: float
    sinks: Tensor | None


class PagedStep(NamedTuple):
    """A step's inputs, on the model's device."""

    token_ids: Tensor
    positions: Tensor
    logit_rows: Tensor
    """At least one, even if none is wanted."""
    attend: Callable[[int, Call], Tensor]
    """Takes the layer's number. A layer that the cache has not met yet is given one block."""


class PagedCache(Protocol):
    @property
    def block_bytes(self) -> int:
        """Of all layers together."""

    def resize(self, blocks: int) -> None:
        """What the cache held is lost."""

    def forget_layers(self) -> None: ...

    def begin(self, step: Step) -> PagedStep: ...


_attend: ContextVar[Callable[[Call], Tensor]] = ContextVar("attend")


@contextmanager
def attending(step: PagedStep) -> Iterator[None]:
    """Layers are told apart by the order of their calls."""
    layers = itertools.count()
    reset = _attend.set(lambda call: step.attend(next(layers), call))
    try:
        yield
    finally:
        _attend.reset(reset)


def _attention_interface(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor):
        raise NotImplementedError("it makes an attention mask of its own")
    for name in _REFUSED_ARGUMENTS:
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = Call(queries, keys, values, attention_mask, scale, softcap or 0.0, s_aux)
    return _attend.get()(call)[None], None


def _mask_interface(mask_function: Visibility, **_: Any) -> Visibility:
    """In place of a mask, the rule itself. A window of any size then holds, whoever applies it."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attention_interface)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_interface)

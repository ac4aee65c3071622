"""Paged attention behind transformers' attention interface.

The model sees a step as one long sequence with the right positions. Only attention, which is ours,
knows where one request ends and the next begins.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.scheduling.step import Span

IMPLEMENTATION = "headrace"

Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""The model's own rule, of batch, head, query position and key position, for who sees whom."""
LayerCache = tuple[Tensor, Tensor]
"""Keys and values, each [place, KV head, dimension]."""


class _Group(NamedTuple):
    """Spans of one size and of about one length, which one call can take with little padding."""

    rows: Tensor  # [spans, tokens]
    positions: Tensor  # [spans, tokens]
    places: Tensor  # [spans, keys]


class PagedStep:
    """Layers are told apart by the order of their calls. One without a cache gets a block."""

    current: ContextVar["PagedStep"] = ContextVar("paged_step")

    def __init__(self, caches: list[LayerCache], spans: Sequence[Span]) -> None:
        self._caches = caches
        self._layer = 0
        self._masks: dict[tuple[int, Visibility | None], Tensor] = {}
        alike: defaultdict[tuple[int, int], list[tuple[int, Span]]] = defaultdict(list)
        positions: list[int] = []
        new_places = []
        for span in spans:
            size, end = len(span.token_ids), span.start + len(span.token_ids)
            alike[size, end.bit_length()].append((len(positions), span))
            for at in range(span.start, end):
                positions.append(at)
                new_places.append(span.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE)
        self.positions, self._new_places = torch.tensor(positions), torch.tensor(new_places)
        self._groups = [self._group(size, members) for (size, _), members in alike.items()]

    def _group(self, size: int, members: list[tuple[int, Span]]) -> _Group:
        rows = torch.tensor([first for first, _ in members])[:, None] + torch.arange(size)
        positions = self.positions[rows]
        # Padding repeats a span's last key. It is masked, but an unwritten place could hold NaN.
        keys = torch.arange(int(positions.max()) + 1).minimum(positions[:, -1:])
        places = [
            torch.tensor(span.blocks)[own // BLOCK_SIZE] * BLOCK_SIZE + own % BLOCK_SIZE
            for own, (_, span) in zip(keys, members, strict=True)
        ]
        return _Group(rows, positions, torch.stack(places))

    def attend(
        self, qkv: Sequence[Tensor], visible: Visibility | None, scale: float, cap: float | None
    ) -> Tensor:
        """All are [tokens, heads, dimension]."""
        queries, *new = qkv
        if self._layer == len(self._caches):
            key_block, value_block = (x.new_empty(BLOCK_SIZE, *x.shape[1:]) for x in new)
            self._caches.append((key_block, value_block))
        cache = self._caches[self._layer]
        self._layer += 1
        for stored, fresh in zip(cache, new, strict=True):
            stored[self._new_places] = fresh

        attended = queries.new_empty(*queries.shape[:2], new[1].shape[2])
        for index, (rows, _, places) in enumerate(self._groups):
            q, k, v = (x.transpose(1, 2) for x in (queries[rows], *(c[places] for c in cache)))
            attended[rows] = _attend(q, k, v, self._mask(index, visible), scale, cap).transpose(
                1, 2
            )
        return attended

    def _mask(self, index: int, visible: Visibility | None) -> Tensor:
        if (index, visible) not in self._masks:
            group, zero = self._groups[index], torch.tensor(0)
            queries, keys = group.positions[:, None, :, None], torch.arange(group.places.shape[1])
            mask = keys <= queries
            self._masks[index, visible] = (
                mask & visible(zero, zero, queries, keys) if visible else mask
            )
        return self._masks[index, visible]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT * (scale / cap)).tanh() * cap
    return scores.masked_fill(~mask, -math.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def _attention_interface(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if s_aux is not None:
        raise NotImplementedError("attention sinks")
    qkv = [x[0].transpose(0, 1) for x in (query, key, value)]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return PagedStep.current.get().attend(qkv, attention_mask, scale, softcap)[None], None


def _mask_interface(mask_function: Visibility, **_: Any) -> Visibility:
    """In place of a mask, the rule itself. A window of any size then holds, whoever applies it."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attention_interface)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_interface)

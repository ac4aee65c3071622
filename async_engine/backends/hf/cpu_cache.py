"""A transformers model's KV cache on the CPU, and attention over it in plain torch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.hf.attention import Call, PagedStep, Visibility
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.scheduling.step import FED_BACK, Span, Step

_LayerCache = tuple[Tensor, Tensor]
"""Keys and values, each [place, KV head, dimension]."""


class CpuCache:
    def __init__(self) -> None:
        self.last_tokens: dict[int, int] = {}
        self._layers: list[_LayerCache] = []

    @property
    def block_bytes(self) -> int:
        return sum(half[:BLOCK_SIZE].nbytes for layer in self._layers for half in layer)

    def resize(self, blocks: int) -> None:
        places = blocks * BLOCK_SIZE
        self._layers = [
            (keys.new_empty(places, *keys.shape[1:]), values.new_empty(places, *values.shape[1:]))
            for keys, values in self._layers
        ]

    def forget_layers(self) -> None:
        self._layers = []

    def begin(self, step: Step) -> PagedStep:
        spans = list(step.spans)
        token_ids = [
            self.last_tokens[span.slot] if token_id == FED_BACK else token_id
            for span in spans
            for token_id in span.token_ids
        ]
        attention = _StepAttention(self._layers, spans)
        logit_rows = torch.tensor(step.logit_tokens.tolist() or [0])
        return PagedStep(torch.tensor(token_ids), attention.positions, logit_rows, attention.attend)


class _Group(NamedTuple):
    """Spans of one size and of about one length, which one call can take with little padding."""

    rows: Tensor  # [spans, tokens]
    positions: Tensor  # [spans, tokens]
    places: Tensor  # [spans, keys]


class _StepAttention:
    def __init__(self, layers: list[_LayerCache], spans: Sequence[Span]) -> None:
        self._layers = layers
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

    def attend(self, layer: int, call: Call) -> Tensor:
        queries, new = call.queries, (call.keys, call.values)
        if layer == len(self._layers):
            _refuse_what_is_not_implemented(call)
            key_block, value_block = (x.new_empty(BLOCK_SIZE, *x.shape[1:]) for x in new)
            self._layers.append((key_block, value_block))
        cache = self._layers[layer]
        for stored, fresh in zip(cache, new, strict=True):
            stored[self._new_places] = fresh

        attended = queries.new_empty(*queries.shape[:2], call.values.shape[2])
        for index, (rows, _, places) in enumerate(self._groups):
            q, k, v = (x.transpose(1, 2) for x in (queries[rows], *(c[places] for c in cache)))
            mask = self._mask(index, call.visible)
            attended[rows] = _attend(q, k, v, mask, call.scale, call.softcap).transpose(1, 2)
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


def _refuse_what_is_not_implemented(call: Call) -> None:
    if call.sinks is not None:
        raise NotImplementedError("attention sinks, which need device cuda")
    first, second = torch.arange(2)
    if call.visible and call.visible(first, first, first, second):
        raise NotImplementedError("its mask is not causal")


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT * (scale / cap)).tanh() * cap
    return scores.masked_fill(~mask, -math.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

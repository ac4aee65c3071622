"""A transformers model's KV cache on a GPU, and attention over it in our Triton kernels."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import POSITION, SLOT, TOKEN_ID, Batch, BlockTables, pack_batch
from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.rope import rope_and_store
from headrace.backends.cuda.splits import Division, SplitRule
from headrace.backends.hf.attention import Call, PagedStep, Visibility
from headrace.backends.torch_memory import allocate_kv
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.model.description import Attention, KvCache
from headrace.model.stored import Matrix
from headrace.scheduling.step import FED_BACK, Step

_WIDEST_HEAD = 512
# The model makes its own projections, and the kernels never look at them.
_NO_MATRIX = Matrix(0, 0, ())


@dataclass(slots=True)
class _Layer:
    attention: Attention
    launch: PagedAttention
    kv: Tensor


class CudaCache:
    """Only a layer's first call waits for the GPU, to see what the layer asks for."""

    def __init__(self, gpu: Gpu, slots: int, positions: int, last_tokens: Tensor) -> None:
        self._gpu, self._positions, self._last_tokens = gpu, positions, last_tokens
        self._tables = BlockTables(slots, positions, gpu.device, gpu.upload)
        self._layers: list[_Layer] = []

    @property
    def block_bytes(self) -> int:
        return sum(layer.kv[:, :BLOCK_SIZE].nbytes for layer in self._layers)

    def resize(self, blocks: int) -> None:
        for layer in self._layers:
            layer.kv = allocate_kv(layer.attention.cache, blocks, layer.kv.dtype, layer.kv.device)

    def forget_layers(self) -> None:
        self._layers = []

    def begin(self, step: Step) -> PagedStep:
        self._tables.update(step.spans)
        tile_sizes = {layer.launch.tile_tokens for layer in self._layers}
        batch = pack_batch(step, tile_sizes, False, self._gpu.upload)
        assert batch.logit_rows is not None
        words = batch.tokens.T.long()
        given = words[TOKEN_ID.value]
        token_ids = torch.where(given == FED_BACK, self._last_tokens[words[SLOT.value]], given)
        attend = partial(self._attend, batch, {})
        return PagedStep(token_ids, words[POSITION.value], batch.logit_rows, attend)

    def _attend(
        self, batch: Batch, divisions: dict[SplitRule, Division], index: int, call: Call
    ) -> Tensor:
        if index == len(self._layers):
            self._layers.append(self._new_layer(call))
        layer, tables = self._layers[index], self._tables.blocks
        dim = layer.attention.cache.head_dim
        heads = [_widened(x, dim) for x in (call.queries, call.keys, call.values)]
        projected = torch.cat(heads, 1).flatten(1).to(layer.kv.dtype)
        # With no rotations and no norms, it only stores.
        rope_and_store(batch.tokens, tables, projected, None, layer.kv, layer.attention, {})
        sinks = None if call.sinks is None else call.sinks.float()
        attended = layer.launch(batch, tables, projected, layer.kv, sinks, divisions)
        # Some models take a view of the result.
        return attended.view(len(attended), -1, dim)[:, :, : call.values.shape[2]].contiguous()

    def _new_layer(self, call: Call) -> _Layer:
        dtype, device = call.values.dtype, self._gpu.device
        dim = max(call.keys.shape[2], call.values.shape[2])
        if dim > _WIDEST_HEAD:
            raise NotImplementedError(
                f"its heads have {dim} columns, and on a GPU the limit is {_WIDEST_HEAD}"
            )
        attention = Attention(
            input=_NO_MATRIX,
            output=_NO_MATRIX,
            heads=call.queries.shape[1],
            cache=KvCache(call.keys.shape[1], dim + dim % 2),
            scale=float(call.scale),
            rope=None,
            window=_window(call.visible, self._positions, device) if call.visible else 0,
            softcap=call.softcap,
        )
        launch = PagedAttention(attention, dtype, self._gpu.processors)
        return _Layer(attention, launch, allocate_kv(attention.cache, 1, dtype, device))


def _widened(heads: Tensor, dim: int) -> Tensor:
    """The kernels take one even size for keys and values. Zeros change no product."""
    return heads if heads.shape[2] == dim else functional.pad(heads, (0, dim - heads.shape[2]))


def _window(visible: Visibility, positions: int, device: torch.device) -> int:
    """How far back the rule lets a query see, or 0 if that is the whole context.

    Not every model with a window passes its size to attention, but each follows its rule.
    """
    keys = torch.arange(positions, device=device)
    # Two neighbours tell a window from chunks, whatever their size.
    queries = torch.cat([keys[:: positions // 4], keys[-2:]])[:, None]
    seen, distances = visible(keys[0], keys[0], queries, keys), queries - keys
    window = positions - int((~seen.expand_as(distances)[-1]).sum())
    if (seen != ((distances >= 0) & (distances < window))).any():
        raise NotImplementedError(
            f"over {positions} positions its mask is neither causal nor a sliding window, "
            "and a GPU takes no other: lower context_length, or use device cpu"
        )
    return window if window < positions else 0

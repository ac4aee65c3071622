"""One layer's attention on random keys, for a sweep of its tile sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from headrace.backends.cuda.attention import DEFAULT_TILING, PagedAttention, Tiling
from headrace.backends.cuda.batch import BlockTables, pack_batch
from headrace.backends.cuda.gpu import Gpu
from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.load_tests.gpu.layers import Work
from headrace.model.description import Attention
from headrace.scheduling.step import Span, Step

Extents = tuple[tuple[int, int], ...]
"""For each sequence of a step, its cached tokens and its new ones."""


@dataclass(frozen=True, slots=True)
class SweepSizes:
    loads: dict[str, Extents] = field(
        default_factory=lambda: {
            "256 short": ((192, 1),) * 256,
            "16 of 4,000": ((4000, 1),) * 16,
            "32,000 among 63 short": ((32_000, 1), *((192, 1),) * 63),
            "a prompt of 2,000": ((0, 2000),),
        }
    )
    values: dict[str, tuple[int, ...]] = field(
        default_factory=lambda: {
            "stages": (1, 2, 3, 4),
            "decode_keys": (16, 32, 64, 128),
            "split_keys": (128, 256, 512, 1024),
            "programs_per_processor": (1, 2, 4, 8),
            "prefill_rows": (32, 64, 128),
            "prefill_keys": (32, 64, 128),
        }
    )
    """By field of `Tiling`."""

    def tilings(self) -> Iterator[tuple[str, Tiling]]:
        """Each differs from the default in one field."""
        for name, values in self.values.items():
            for value in values:
                if value != getattr(DEFAULT_TILING, name):
                    yield f"{name}={value}", replace(DEFAULT_TILING, **{name: value})


def attention_work(
    gpu: Gpu, attention: Attention, dtype: torch.dtype, tiling: Tiling, extents: Extents
) -> Work:
    spans, blocks = [], 0
    for slot, (cached, new) in enumerate(extents):
        own = tuple(range(blocks, blocks := blocks + blocks_for(cached + new)))
        spans.append(Span(slot, cached, (0,) * new, own))
    step = Step.of(spans, (), ())
    tables = BlockTables(len(spans), max(map(sum, extents)), gpu.device, gpu.upload)
    tables.update(step.spans)
    paged = PagedAttention(attention, dtype, gpu.processors, tiling)
    batch = pack_batch(step, {paged.tile_tokens}, False, gpu.upload)
    random = partial(torch.randn, dtype=dtype, device=gpu.device)
    kv = random(2, blocks * BLOCK_SIZE, attention.cache.heads, attention.cache.head_dim)
    projected = random(step.token_count, attention.input.outputs)
    return Work(partial(paged, batch, tables.blocks, projected, kv, None), kv.nbytes)

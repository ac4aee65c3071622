"""Compiles attention alone, for heads of one size, and prints what was built.

python -m tests.support.compile_attention CAPABILITY HEAD_SIZE
"""

import json
import sys
from functools import partial

import torch

from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import PADDING, Batch
from headrace.model.description import Attention, KvCache
from tests.support.compile_kernels import MetaGpu, compile_instead_of_launching, describe


def launch(attention):
    empty = partial(torch.empty, device=MetaGpu.device)
    heads, cache, dtype = attention.heads, attention.cache, torch.bfloat16
    attend = PagedAttention(attention, dtype, MetaGpu.processors)
    tokens, tiles = empty(1, len(PADDING), dtype=torch.int32), empty(1, 2, dtype=torch.int32)
    attend(
        Batch(tokens, tiles, {attend.tile_tokens: tiles}, None, None),
        empty(256, 2048, dtype=torch.int64),
        empty(1, 2 * (heads + cache.heads) * cache.head_dim, dtype=dtype),
        empty(2, 16, cache.heads, cache.head_dim, dtype=dtype),
        empty(heads) if attention.gated else None,
    )


def main(capability, dim):
    launches, cache = compile_instead_of_launching(int(capability)), KvCache(8, int(dim))
    launch(Attention(None, None, 24, cache, 0.1, None))
    # With every extra, and a window so short that decode is never split.
    launch(Attention(None, None, 32, cache, 0.1, None, window=128, gated=True, softcap=50.0))
    print(json.dumps([describe(kernel) for kernel in launches]))


if __name__ == "__main__":
    main(*sys.argv[1:])

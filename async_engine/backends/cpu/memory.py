"""The KV caches and the recurrent states, as the kernels lay them out."""

import math
from itertools import accumulate

import torch

from headrace.backends.cpu.library import States
from headrace.backends.cpu.packing import BAND, round_up, untouched_zeros
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.model.description import KvCache, Model, Recurrence
from headrace.scheduling.scheduler import Capacity

_FLOAT_BYTES = torch.float32.itemsize


class NativeMemory:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self.blocks = capacity.blocks
        self.kv = {cache: untouched_zeros(self.blocks * _bytes(cache)) for cache in model.caches}
        *offsets, floats = accumulate(map(_floats, model.recurrences), initial=0)
        self.state_offsets = dict(zip(model.recurrences, offsets, strict=True))
        count = capacity.slots + (capacity.snapshots or 0)
        self._states = untouched_zeros(max(1, count * floats * _FLOAT_BYTES), huge_pages=True)
        self.states = States(self._states.data_ptr(), floats)


def block_bytes(model: Model) -> int:
    return sum(map(_bytes, model.caches))


def state_bytes(model: Model) -> int:
    return sum(map(_floats, model.recurrences)) * _FLOAT_BYTES


def _bytes(cache: KvCache) -> int:
    return 2 * cache.heads * BLOCK_SIZE * round_up(cache.head_dim, BAND) * torch.bfloat16.itemsize


def _floats(part: Recurrence) -> int:
    *rows, columns = part.state_shape
    return math.prod(rows) * round_up(columns, BAND)

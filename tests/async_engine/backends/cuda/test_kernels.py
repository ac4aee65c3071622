"""Each op against its torch reference, on inputs that the reference's own op also gets."""

import random

import pytest
import torch

from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import Batch, BlockTables, pack_batch, pack_tokens
from headrace.backends.cuda.ops import CudaOps, Resident
from headrace.backends.torch_ops import Linear, TorchOps, kv_shape
from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.scheduling.step import FED_BACK, Span, Step
from tests.support.devices import model_config
from tests.support.gpu import DTYPES, open_gpu

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", DTYPES)]

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 4e-2}
LAST_TOKENS = torch.tensor([7, 8, 9, 10, 11], dtype=torch.int32)
# Query heads, KV heads and their size.
HEADS = [(3, 3, 6), (14, 2, 16), (4, 1, 80), (20, 1, 32)]


class Bench:
    """One step for both kinds of op. `stretches` has each sequence's tokens cached and new."""

    def __init__(self, config, dtype, stretches, processors=2):
        self.gpu, self.name, self.dtype = open_gpu(), dtype, getattr(torch, dtype)
        self._generator = torch.Generator().manual_seed(0)
        needs = [blocks_for(cached + new) for cached, new in stretches]
        free = random.Random(0).sample(range(sum(needs) + 1), sum(needs))
        self.spans = tuple(
            Span(
                4 - index, cached, (*range(new - 1), FED_BACK), tuple(free.pop() for _ in range(n))
            )
            for index, ((cached, new), n) in enumerate(zip(stretches, needs, strict=True))
        )
        self.rows = sum(new for _, new in stretches)
        self.kv = torch.full(kv_shape(config, sum(needs) + 1), torch.nan, dtype=self.dtype)
        for span in self.spans:
            for position in range(span.start):
                place = span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                self.kv[:, :, place] = self.random(*self.kv[:, :, place].shape)
        self.reference = TorchOps(config, self.kv, Step(self.spans, (), ()), LAST_TOKENS)

        tables = BlockTables(5, config.max_positions, self.gpu.device, self.gpu.upload)
        tables.update(self.spans)
        attention = PagedAttention(config, self.dtype, processors)
        frequencies = torch.tensor(config.rope_frequencies)
        tensors = map(self.send, (frequencies, self.kv, tables.blocks, LAST_TOKENS))
        self.resident = Resident(config, attention, *tensors, head=None, logits=None)
        batch = pack_batch(self.spans, (), attention.tile_tokens, self.gpu.upload)
        self.ops = CudaOps(self.resident, batch)

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.dtype)

    def send(self, tensor):
        return None if tensor is None else tensor.to(self.gpu.device, copy=True)

    def check(self, actual, expected):
        limit = TOLERANCE[self.name]
        torch.testing.assert_close(actual.cpu(), expected, rtol=limit, atol=limit, equal_nan=True)


def test_embedding_reads_the_token_that_each_slot_drew_last(dtype):
    bench = Bench(model_config(hidden_size=37), dtype, [(0, 3), (5, 1)])
    table = bench.random(101, 37)
    embedded = bench.ops.embed(Linear(bench.send(table), None))
    assert torch.equal(embedded.cpu(), table[[0, 1, 11, 10]])


def test_rotations_hold_far_into_a_long_context(dtype):
    bench = Bench(model_config(head_dim=6, rope_scale=1.25), dtype, [(0, 1)])
    spans = (Span(0, 131_000, (1, 2, 3), (0,)),)
    ops = CudaOps(bench.resident, Batch(bench.gpu.upload(pack_tokens(spans)), None, None, None))
    reference = TorchOps(bench.resident.config, bench.kv, Step(spans, (), ()), LAST_TOKENS)
    bench.check(ops.rotations(), reference.rotations())


@pytest.mark.parametrize("width", [1, 37, 5000])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, width, adds):
    bench = Bench(model_config(), dtype, [(0, 3)])
    residual, weight = 300 * bench.random(3, width), bench.random(width)  # Squares overflow f16.
    residual[1] = 0
    update = bench.random(3, width) if adds else None
    on_device = bench.send(residual)

    normed = bench.ops.add_norm(on_device, bench.send(update), bench.send(weight))

    bench.check(normed, bench.reference.add_norm(residual, update, weight))
    assert torch.equal(on_device.cpu(), residual)


@pytest.mark.parametrize("width", [1, 1500])
def test_gated_linear(dtype, width):
    bench = Bench(model_config(intermediate_size=width), dtype, [(0, 3)])
    x, matrix = torch.eye(3, dtype=bench.dtype), Linear(40 * bench.random(2 * width, 3), None)
    gated = bench.ops.gated_linear(bench.send(x), Linear(*map(bench.send, matrix)))
    bench.check(gated, bench.reference.gated_linear(x, matrix))


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_rope_writes_its_own_places_and_no_other(dtype, heads, kv_heads, dim, normed):
    config = model_config(dim, heads=heads, kv_heads=kv_heads)
    bench = Bench(config, dtype, [(14, 4), (32, 1)])
    qkv = bench.random(bench.rows, (heads + 2 * kv_heads) * dim)
    norms, rotations = bench.random(2 * dim) if normed else None, bench.reference.rotations()
    on_device = bench.send(qkv)

    bench.ops.rope_and_store(on_device, bench.send(rotations), bench.send(norms), 1)

    bench.reference.rope_and_store(qkv, rotations, norms, 1)
    bench.check(on_device[:, : heads * dim], qkv[:, : heads * dim])
    bench.check(bench.resident.kv, bench.kv)


def check_attention(bench, sharpness=1):
    config = bench.resident.config
    qkv = bench.random(bench.rows, (config.heads + 2 * config.kv_heads) * config.head_dim)
    bench.reference.rope_and_store(qkv, bench.reference.rotations(), None, 1)
    bench.resident.kv.copy_(bench.kv)
    qkv *= sharpness
    bench.check(bench.ops.attention(bench.send(qkv), 1), bench.reference.attention(qkv, 1))


@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_attention_over_prefill_and_decode_together(dtype, heads, kv_heads, dim, window):
    config = model_config(dim, heads=heads, kv_heads=kv_heads, windows=(0, window))
    check_attention(Bench(config, dtype, [(0, 1), (70, 19), (128, 1), (0, 2), (63, 1)]))


@pytest.mark.parametrize("window", [1, 2])
def test_attention_where_a_tile_of_keys_lies_wholly_outside_a_rows_window(dtype, window):
    config = model_config(heads=1, kv_heads=1, windows=(0, window))
    check_attention(Bench(config, dtype, [(40, 100)]))


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("processors", [1, 132])
def test_decode_split_over_a_long_context(dtype, processors, window):
    config = model_config(heads=2, kv_heads=1, windows=(0, window))
    check_attention(Bench(config, dtype, [(1000, 1), (3, 1)], processors), sharpness=4)

"""One step for the CUDA ops and for their torch reference, with the same weights and memory."""

import math
import random
from functools import partial
from itertools import pairwise

import torch

from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import BlockTables, pack_batch
from headrace.backends.cuda.buckets import Bucket
from headrace.backends.cuda.ops import CudaOps, Resident
from headrace.backends.cuda.packing import CudaPlacer
from headrace.backends.cuda.products import Products
from headrace.backends.cuda.staging import Staging
from headrace.backends.torch_memory import Memory, TorchPlacer, allocate
from headrace.backends.torch_ops import TorchOps
from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.model.description import Attention, Model, Norm
from headrace.model.pieces import SLAB_UNIT, Piece, Slab
from headrace.model.stored import Matrix, Vector
from headrace.model.weights import Weights
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import FED_BACK, Span, Step
from tests.support.gpu import open_gpu
from tests.support.quantized import random_quantized

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 4e-2}
LAST_TOKENS = torch.tensor([7, 8, 9, 10, 11], dtype=torch.int32)
SLOTS, SNAPSHOTS = len(LAST_TOKENS), 4
FOUR_DECODES = Bucket(4, 4, only_decodes=True)


def a_norm(width, epsilon=1e-5):
    return Norm(Vector((width,)), epsilon)


def a_matrix(outputs, inputs, bias=False, **settings):
    return Matrix(outputs, inputs, (), ("somewhere",) * bias, **settings)


class OpBench:
    """`parts` get random weights. `stretches` has each sequence's tokens cached and new.

    The sequences take the slots from the last one down. Whatever they have not written is NaN.
    Each matrix is cut into a piece for each of `schemes`, of which None is plain.
    """

    def __init__(
        self,
        dtype,
        parts,
        stretches,
        processors=2,
        restores=(),
        saves=(),
        schemes=(None,),
        reordered=False,
    ):
        self.gpu, self.name, self.dtype = open_gpu(), dtype, getattr(torch, dtype)
        self._generator = torch.Generator().manual_seed(0)
        model = Model(None, tuple(parts), None, None, False, 1024, self.dtype)
        needs = [blocks_for(cached + new) for cached, new in stretches]
        free = random.Random(0).sample(range(sum(needs) + 1), sum(needs))
        spans = tuple(
            Span(slot, cached, (*range(new - 1), FED_BACK), tuple(free.pop() for _ in range(n)))
            for slot, (cached, new), n in zip(range(SLOTS)[::-1], stretches, needs, strict=False)
        )
        self.step = Step.of(spans, (), (), restores=restores, saves=saves)
        self.rows = self.step.token_count
        pieces = {m: [*self._random_pieces(m, schemes, reordered)] for m in model.parts(Matrix)}

        def placed(placer):
            return {m: tuple(placer.piece(*piece) for piece in pieces[m]) for m in pieces}

        self.weights = Weights(
            placed(TorchPlacer(self.dtype, torch.device("cpu"))),
            {vector: self.random(*vector.shape).float() for vector in model.parts(Vector)},
        )
        self.memory = self._random_memory(model, Capacity(sum(needs) + 1, SLOTS, 0, SNAPSHOTS))
        self.reference = TorchOps(self.weights, self.memory, self.step, LAST_TOKENS)

        tables = BlockTables(SLOTS, model.max_positions, self.gpu.device, self.gpu.upload)
        tables.update(self.step.spans)
        attentions = {a: PagedAttention(a, self.dtype, processors) for a in model.parts(Attention)}
        matrices = placed(CudaPlacer(self.dtype, self.gpu.device))
        self.resident = Resident(
            Weights(matrices, self.send(self.weights.vectors)),
            Products(matrices.items(), self.dtype, self.gpu.device, processors),
            Memory(self.send(self.memory.kv), self.send(self.memory.states), SLOTS),
            attentions,
            {rope: self.send(torch.tensor(rope.frequencies)) for rope in model.ropes},
            tables.blocks,
            self.send(LAST_TOKENS),
            head=None,
            logits=self.send(self.random(0)),
        )
        # Recurrent layers tell a step with chunks by its prefill tiles, and real models have some.
        tile_sizes = {attention.tile_tokens for attention in attentions.values()} or {16}
        self._tile_sizes, self._tables = tile_sizes, tables
        self.ops = CudaOps(self.resident, pack_batch(self.step, tile_sizes, True, self.gpu.upload))

    def in_a_graph(self, launch, bucket=FOUR_DECODES):
        """Replays `launch`, which takes the ops, for this step with padding up to the bucket."""
        staging = Staging(self.gpu, bucket, self._tile_sizes, self._tables)
        replay = self.gpu.capture(lambda: launch(CudaOps(self.resident, staging.batch(bucket))))
        parcel = staging.new_parcel()
        staging.fill(parcel, self.step, bucket, self.step.rows)
        staging.send(parcel, bucket)
        replay()

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.dtype)

    def send(self, held):
        if isinstance(held, dict):
            return {part: self.send(value) for part, value in held.items()}
        return None if held is None else held.to(self.gpu.device, copy=True)

    def check(self, actual, expected):
        limit = TOLERANCE[self.name]
        torch.testing.assert_close(actual.cpu(), expected, rtol=limit, atol=limit, equal_nan=True)

    def check_memory(self):
        for cache, expected in self.memory.kv.items():
            self.check(self.resident.memory.kv[cache], expected)
        for part, expected in self.memory.states.items():
            self.check(self.resident.memory.states[part], expected)

    def _random_pieces(self, matrix, schemes, reordered):
        experts, inputs, generator = matrix.experts, matrix.inputs, self._generator
        cuts = [matrix.rows * index // len(schemes) for index in range(len(schemes) + 1)]
        for scheme, (first, end) in zip(schemes, pairwise(cuts), strict=True):
            orders = None
            if scheme and reordered:
                orders = torch.rand(experts, inputs, generator=generator).argsort()
            piece = Piece(matrix, first, end - first, scheme, orders)
            slabs = [
                slab for expert in range(experts) for slab in self._random_slabs(piece, expert)
            ]
            yield piece, slabs, self.random(experts, piece.rows) if matrix.bias else None

    def _random_slabs(self, piece, expert):
        halves, inputs = piece.rows // piece.outputs, piece.matrix.inputs
        for first in range(0, piece.outputs, SLAB_UNIT):
            shape = halves, min(SLAB_UNIT, piece.outputs - first)
            if piece.scheme:
                seed = int(torch.randint(1 << 30, (), generator=self._generator))
                rows = random_quantized(piece.scheme, math.prod(shape), inputs, seed)
                yield Slab(expert, first, rows.map(partial(torch.unflatten, dim=0, sizes=shape)))
            else:
                yield Slab(expert, first, self.random(*shape, inputs) * inputs**-0.5)

    def _random_memory(self, model, capacity):
        memory = allocate(model, capacity, self.dtype, torch.device("cpu"))
        for tensor in (*memory.kv.values(), *memory.states.values()):
            tensor.fill_(torch.nan)
        restores = dict(self.step.restores)
        for span in self.step.spans:
            for kv in memory.kv.values():
                for position in range(span.start):
                    place = span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                    kv[:, place] = self.random(*kv[:, place].shape)
            source = SLOTS + restores[span.slot] if span.slot in restores else span.slot
            for states in memory.states.values() if span.start else ():
                states[source] = self.random(*states[source].shape)
        return memory

"""Sets the GPU up, and then turns steps into launches."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np
import torch

from headrace.backends.cuda.attention import PagedAttention
from headrace.backends.cuda.batch import Batch, BlockTables, pack_batch
from headrace.backends.cuda.gpu import Gpu
from headrace.backends.cuda.graphs import DecodeGraphs
from headrace.backends.cuda.ops import CudaOps, Resident
from headrace.backends.cuda.packing import CudaPlacer
from headrace.backends.cuda.products import Products
from headrace.backends.cuda.start_up import (
    DEFAULT_MAX_RUNNING,
    DEFAULT_STEP_TOKENS,
    chosen_dtype,
    on_out_of_memory,
    pool_blocks,
)
from headrace.backends.cuda.warm_up import warm_up_steps
from headrace.backends.device import Landed
from headrace.backends.state_room import state_room
from headrace.backends.torch_memory import allocate, block_bytes, state_bytes
from headrace.cache.block_pool import blocks_for
from headrace.model.checkpoint import TensorSource
from headrace.model.decoder import forward
from headrace.model.description import Attention, Model
from headrace.model.weights import load_weights
from headrace.options import EngineOptions
from headrace.sampler.rows import Masks, Samples
from headrace.sampler.triton.sampler import TritonSampler
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import Step


class CudaRunner:
    def __init__(
        self,
        gpu: Gpu,
        model: Model,
        source: TensorSource,
        vocab_size: int,
        options: EngineOptions,
    ) -> None:
        dtype, device = chosen_dtype(model.dtype, options), gpu.device
        traits = gpu.name, str(dtype).removeprefix("torch."), options.quantization
        self.description = f"cuda ({', '.join(filter(None, traits))})"
        self._gpu, self._model = gpu, model
        self._graphs: DecodeGraphs | None = None
        with on_out_of_memory("the weights: use a smaller model, or free the GPU of other work"):
            int8 = options.quantization == "int8"
            weights = load_weights(model, source, CudaPlacer(dtype, device), int8)
            products = Products(weights.matrices.items(), dtype, device, gpu.processors)

        gpu.drop_cache()
        room = state_room(options, state_bytes(model), gpu.free_bytes(), DEFAULT_MAX_RUNNING)
        slots, step_tokens = room.slots, options.step_tokens or DEFAULT_STEP_TOKENS
        self.capacity = Capacity(1, slots, step_tokens, room.snapshots)
        with on_out_of_memory("the recurrent states: lower max_running or state_cache_bytes"):
            memory = allocate(model, self.capacity, dtype, device)

        attentions = {a: PagedAttention(a, dtype, gpu.processors) for a in model.parts(Attention)}
        self._tile_sizes = {attention.tile_tokens for attention in attentions.values()}
        with on_out_of_memory("a step: lower step_tokens, max_running or context_length"):
            self._sampler = TritonSampler(slots, vocab_size, device, gpu.upload)
            self._tables = BlockTables(slots, model.max_positions, device, gpu.upload)
            self._resident = Resident(
                weights,
                products,
                memory,
                attentions,
                {rope: gpu.upload(np.array(rope.frequencies, np.float32)) for rope in model.ropes},
                self._tables.blocks,
                self._sampler.last_tokens,
                model.head,
                torch.empty(slots, model.vocab_size, dtype=dtype, device=device),
            )
            gpu.drop_cache()
            # What these steps take stays in torch's cache, so the pool is sized around it.
            for step, masks in warm_up_steps(
                self.capacity, model.max_positions, vocab_size, products.fewest_rows
            ):
                self.forward(step)
                self.sample(step, masks)()

        useful, free = slots * blocks_for(model.max_positions), gpu.free_bytes()
        blocks = pool_blocks(options.kv_cache_bytes, block_bytes(model, dtype), useful, free)
        self.capacity = dataclasses.replace(self.capacity, blocks=blocks)
        with on_out_of_memory("the KV cache and the graphs: lower kv_cache_bytes or max_running"):
            # With no slots, since the states have their memory already.
            memory.kv.update(allocate(model, Capacity(blocks, 0, 0), dtype, device).kv)
            self._graphs = DecodeGraphs(gpu, min(slots, step_tokens), self._launch)

    def forward(self, step: Step) -> None:
        gpu = self._gpu
        started = gpu.mark()
        self._tables.update(step.spans)
        if self._graphs and self._graphs.fits(step):
            self._graphs.replay(step)
        else:
            is_recurrent = bool(self._model.recurrences)
            self._launch(pack_batch(step, self._tile_sizes, is_recurrent, gpu.upload))
        self._forward_marks = started, gpu.mark()
        self.logits = self._resident.logits[: len(step.logit_tokens)]

    def sample(self, step: Step, masks: Masks | None) -> Callable[[], Landed]:
        gpu = self._gpu
        started = gpu.mark()
        for setup in step.setups:
            self._sampler.set_up(setup)
        records = gpu.download(self._sampler.sample(self.logits, step.rows, masks))
        copied = gpu.mark()
        busy = (self._forward_marks, (started, copied))

        def land() -> Landed:
            copied.synchronize()
            now = time.monotonic()
            seconds = sum(start.elapsed_time(end) for start, end in busy) / 1000
            return Landed(Samples.from_records(records.numpy(), step.rows), now - seconds, now)

        return land

    def _launch(self, batch: Batch) -> None:
        forward(self._model, CudaOps(self._resident, batch))

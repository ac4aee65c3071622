"""The back end in plain torch, which runs anywhere."""

import math
import time
from collections.abc import Callable

import torch

from headrace.backends.device import Landed
from headrace.backends.host import check_weights_fit, host_capacity
from headrace.backends.torch_ops import TorchOps, TorchPlacer, kv_shape
from headrace.model.checkpoint import TensorSource
from headrace.model.config import ModelConfig
from headrace.model.decoder import forward
from headrace.model.weights import load_weights
from headrace.options import EngineOptions
from headrace.sampler.reference import ReferenceSampler
from headrace.sampler.rows import Masks, Samples
from headrace.scheduling.step import Step


class ReferenceRunner:
    def __init__(
        self, config: ModelConfig, source: TensorSource, vocab_size: int, options: EngineOptions
    ) -> None:
        # On most CPUs torch is faster in float32 than in either half type.
        name = "float32" if options.dtype == "auto" else options.dtype
        dtype: torch.dtype = getattr(torch, name)
        self.description = f"reference (plain torch, {name})"
        self._config = config
        check_weights_fit(config.parameters, dtype.itemsize)
        self._weights = load_weights(config, source, TorchPlacer(dtype, torch.device("cpu")))
        block_bytes = math.prod(kv_shape(config, 1)) * dtype.itemsize
        self.capacity = host_capacity(options, block_bytes, config.max_positions)
        self._kv = torch.empty(kv_shape(config, self.capacity.blocks), dtype=dtype)
        self._sampler = ReferenceSampler(self.capacity.slots, vocab_size)

    def forward(self, step: Step) -> None:
        self._started = time.monotonic()
        ops = TorchOps(self._config, self._kv, step, self._sampler.last_tokens)
        self.logits = forward(self._weights, ops)

    def sample(self, step: Step, masks: Masks | None) -> Callable[[], Landed]:
        for setup in step.setups:
            self._sampler.set_up(setup)
        records = self._sampler.sample(self.logits, step.rows, masks)
        landed = Landed(Samples.from_records(records, step.rows), self._started, time.monotonic())
        return lambda: landed

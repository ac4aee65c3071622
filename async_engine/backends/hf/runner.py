"""Steps of a transformers model, on the CPU."""

import time
from collections.abc import Callable

import torch

from headrace.backends.cpu.library import is_built
from headrace.backends.cpu.sampler import NativeSampler
from headrace.backends.device import Landed
from headrace.backends.hf.model import HfModel
from headrace.backends.host import host_capacity, usable_cores
from headrace.errors import LoadError
from headrace.model.hf_config import HfConfig
from headrace.options import EngineOptions
from headrace.sampler.reference import ReferenceSampler
from headrace.sampler.rows import DRAW, Masks, Samples
from headrace.scheduling.step import FED_BACK, Step


class HfRunner:
    def __init__(self, config: HfConfig, vocab_size: int, options: EngineOptions) -> None:
        for name, value, refused in (
            ("device", options.device, options.device.startswith("cuda")),
            ("quantization", options.quantization, options.quantization),
            ("load_format", options.load_format, options.load_format == "dummy"),
        ):
            if refused:
                reason = f"{config.family} runs through transformers, on the CPU, from its weights"
                raise LoadError(f"{name} cannot be {value}: {reason}")
        # On most CPUs torch is faster in float32 than in either half type.
        name = "float32" if options.dtype == "auto" else options.dtype
        self.description = f"cpu (transformers' {config.family}, {name})"
        self._model = HfModel(config, getattr(torch, name))
        self.capacity = host_capacity(options, self._model.block_bytes, config.max_positions)
        self._model.resize_cache(self.capacity.blocks)
        slots = self.capacity.slots
        self._last_tokens = [0] * slots
        self._sampler = (
            NativeSampler(slots, vocab_size, options.threads or usable_cores())
            if is_built()
            else ReferenceSampler(slots, vocab_size)
        )

    def forward(self, step: Step) -> None:
        self._started = time.monotonic()
        spans = [
            span._replace(token_ids=(*span.token_ids[:-1], self._last_tokens[span.slot]))
            if span.token_ids[-1] == FED_BACK
            else span
            for span in step.spans
        ]
        self._logits = self._model.forward(spans, step.logit_tokens.tolist())

    def sample(self, step: Step, masks: Masks | None) -> Callable[[], Landed]:
        for setup in step.setups:
            self._sampler.set_up(setup)
        records = self._sampler.sample(self._logits, step.rows, masks)
        landed = Landed(Samples.from_records(records, step.rows), self._started, time.monotonic())
        for row, token_id in zip(step.rows, landed.samples.token_ids, strict=True):
            if row.target == DRAW:
                self._last_tokens[row.slot] = token_id
        return lambda: landed

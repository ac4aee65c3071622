"""The CPU device: packed weights, a recorded program and the queue that replays it."""

import anyio

from headrace.backends.cpu import library as native
from headrace.backends.cpu.packing import Packer
from headrace.backends.cpu.queue import NativeQueue
from headrace.backends.cpu.recorder import Recorder, kv_block_bytes
from headrace.backends.device import Landed
from headrace.backends.host import check_weights_fit, host_capacity, usable_cores
from headrace.errors import LoadError
from headrace.model.checkpoint import TensorSource
from headrace.model.decoder import forward
from headrace.model.description import Model
from headrace.model.weights import load_weights
from headrace.options import EngineOptions
from headrace.sampler.rows import Masks, Samples
from headrace.scheduling.step import Step


class CpuDevice:
    def __init__(
        self,
        config: Model,
        source: TensorSource,
        vocab_size: int,
        options: EngineOptions,
        instruction_set: str | None = None,
    ) -> None:
        if options.dtype not in ("auto", "bfloat16"):
            raise LoadError(f"dtype is {options.dtype}: on a CPU that needs the reference device")
        instruction_set = instruction_set or native.best_instruction_set()
        threads = options.threads or usable_cores()
        traits = instruction_set, options.quantization, f"{threads} thread{'s' * (threads > 1)}"
        self.description = f"cpu ({', '.join(filter(None, traits))})"

        check_weights_fit(config.parameters, 1 if options.quantization else 2)
        weights = load_weights(config, source, Packer(int8=options.quantization == "int8"))
        self.capacity = host_capacity(options, kv_block_bytes(config), config.max_positions)
        recorder = Recorder(config, self.capacity)
        logits = forward(weights, recorder)
        self.logits = native.Buffer(logits.data, vocab_size, logits.stride)
        self._queue = NativeQueue(
            instruction_set, threads, self.capacity.slots, recorder.program, recorder.tensors
        )

    def enqueue_forward(self, step: Step) -> None:
        self._queue.forward(step)

    def enqueue_sample(self, step: Step, masks: Masks | None = None) -> None:
        for setup in step.setups:
            self._queue.set_up(setup)
        self._queue.sample(self.logits, step.rows, masks)

    async def receive(self) -> Landed:
        await anyio.wait_readable(self._queue.doorbell)
        rows, records, report = self._queue.take()
        return Landed(Samples.from_records(records, rows), report.started, report.finished)

    def close(self) -> None:
        self._queue.close()

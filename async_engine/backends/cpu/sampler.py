"""The C++ sampler by itself, for logits that torch made."""

from collections.abc import Sequence

from torch import Tensor

from headrace.backends.cpu.library import best_instruction_set
from headrace.backends.cpu.program import Buffer
from headrace.backends.cpu.queue import NativeQueue
from headrace.sampler.rows import Int32Array, Masks, Row


class NativeSampler:
    def __init__(
        self, slots: int, vocab_size: int, threads: int, instruction_set: str | None = None
    ) -> None:
        self._queue = NativeQueue(instruction_set or best_instruction_set(), threads, slots)
        self._vocab_size = vocab_size
        self.set_up = self._queue.set_up
        self.close = self._queue.close

    def sample(self, logits: Tensor, rows: Sequence[Row], masks: Masks | None = None) -> Int32Array:
        """Blocks, without the GIL."""
        logits = logits.float().contiguous()
        self._queue.sample(
            Buffer(logits.data_ptr(), self._vocab_size, logits.shape[1]), rows, masks
        )
        return self._queue.take().records

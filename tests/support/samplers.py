"""The fast samplers behind the reference's interface, and shorthands for hand-made rows."""

import numpy as np
import torch

from headrace.backends.cpu.library import INSTRUCTION_SETS, supports
from headrace.sampler.rows import Masks, Row, Samples, SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton.sampler import TritonSampler
from tests.support.gpu import open_gpu, poisoned_memory

RUNNABLE_SETS = tuple(filter(supports, (*INSTRUCTION_SETS, "avx512-bf16-emulated")))


class GpuSampler:
    def __init__(self, slots, vocab_size):
        gpu = open_gpu()
        self._device = gpu.device
        # A call takes as many rows as there are slots, and some tests have a few for one slot.
        self._most_rows = max(slots, 4)
        with poisoned_memory():
            self._sampler = TritonSampler(self._most_rows, vocab_size, gpu.device, gpu.upload)
        self.set_up = self._sampler.set_up

    def sample(self, logits, rows, masks=None):
        if len(rows) > self._most_rows and masks is None:
            calls = (slice(at, at + self._most_rows) for at in range(0, len(rows), self._most_rows))
            return np.concatenate([self.sample(logits[call], rows[call]) for call in calls])
        with poisoned_memory():
            logits = logits.to(self._device).contiguous()
            return self._sampler.sample(logits, rows, masks).cpu().numpy().copy()


def masks_allowing(allowed_by_row, vocab_size):
    """`allowed_by_row` maps a row's index to its allowed token ids."""
    flags = np.zeros((len(allowed_by_row), -(-vocab_size // 32) * 32), dtype=np.uint8)
    for row_flags, tokens in zip(flags, allowed_by_row.values(), strict=True):
        row_flags[list(tokens)] = 1
    return Masks(list(allowed_by_row), np.packbits(flags, axis=1, bitorder="little").view(np.int32))


def sample(sampler, logits, rows, masks=None):
    records = sampler.sample(torch.as_tensor(logits, dtype=torch.float32), rows, masks)
    return Samples.from_records(records, rows)


def distribution(make_sampler, logits, *, prompt=(), output=(), **settings):
    """The 20 likeliest tokens of the distribution that one row is drawn from, as probabilities."""
    sampler = make_sampler(1, len(logits))
    sampler.set_up(SlotSetup(0, Settings(processed_logprobs=True, **settings), prompt, output))
    samples = sample(sampler, torch.as_tensor(logits)[None], [Row(0, 0, alternatives=20)])
    assert not samples.failed
    return {token: float(np.exp(logprob)) for token, logprob in samples.scores[0].top}

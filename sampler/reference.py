"""The sampler in plain torch. It defines the rules, and the fast kernels are tested against it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.sampler import rows as layout
from headrace.sampler.rows import DRAW, NO_LOGPROBS, Int32Array, Masks, Row, SlotSetup
from headrace.sampler.settings import Settings

# Top-p adds up probabilities as integers, so the order of the additions cannot move the cut-off.
MASS_SCALE = 2**30


class ReferenceSampler:
    def __init__(self, slots: int, vocab_size: int) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int64)
        self._vocab_size = vocab_size
        self._slots: dict[int, _Slot] = {}

    def set_up(self, setup: SlotSetup) -> None:
        self._slots[setup.slot] = _Slot(setup, self._vocab_size)

    def sample(self, logits: Tensor, rows: Sequence[Row], masks: Masks | None = None) -> Int32Array:
        """`logits` is [rows, at least vocab_size]. Returns one record for each row."""
        records = np.zeros((len(rows), layout.RECORD_WORDS), dtype=np.int32)
        records[:, layout.TOP_IDS : layout.TOP_LOGPROBS] = -1
        mask_of = dict(zip(masks.rows, masks.bits, strict=True)) if masks else {}
        for index, row in enumerate(rows):
            raw = logits[index, : self._vocab_size].float()
            self._fill(records[index], raw, row, mask_of.get(index))
            if row.target == DRAW:
                token = int(records[index, layout.TOKEN])
                self.last_tokens[row.slot] = token
                self._slots[row.slot].counts[token] += 1
        return records

    def _fill(self, record: Int32Array, raw: Tensor, row: Row, mask: Int32Array | None) -> None:
        slot = self._slots[row.slot]
        adjusted = slot.adjust(raw, row, mask) if row.target == DRAW else raw
        if not (raw.max().isfinite() and adjusted.max().isfinite()):
            record[layout.FAILED] = True
            return
        token, reported = row.target, raw
        if row.target == DRAW:
            token, processed = _draw(adjusted, slot.settings, row.position)
            reported = processed if slot.settings.processed_logprobs else raw
        record[layout.TOKEN] = token
        if row.alternatives != NO_LOGPROBS:
            _score(record, reported, token, row.alternatives)


class _Slot:
    def __init__(self, setup: SlotSetup, vocab_size: int) -> None:
        self.settings = setup.settings
        self.in_prompt = torch.zeros(vocab_size, dtype=torch.bool)
        self.in_prompt[list(setup.prompt)] = True
        output = torch.tensor(setup.output, dtype=torch.int64)
        self.counts = torch.bincount(output, minlength=vocab_size)
        self.bias = torch.zeros(vocab_size)
        for token, bias in setup.settings.bias:
            self.bias[token] = bias

    def adjust(self, logits: Tensor, row: Row, mask: Int32Array | None) -> Tensor:
        settings = self.settings
        logits = logits + self.bias
        if row.ban_stop_tokens:
            logits[list(settings.stop_token_ids)] = -math.inf
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
            logits[torch.from_numpy(allowed == 0)] = -math.inf
        generated = self.counts > 0
        penalty = settings.repetition_penalty
        penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(self.in_prompt | generated, penalised, logits)
        return logits - (
            settings.frequency_penalty * self.counts + settings.presence_penalty * generated
        )


def _draw(logits: Tensor, settings: Settings, position: int) -> tuple[int, Tensor]:
    """The token, and the logits of the distribution that it was drawn from."""
    if not settings.temperature:
        return int(logits.argmax()), logits
    scaled = (logits - logits.max()) * settings.inverse_temperature
    if settings.top_k:
        scaled[logits < logits.topk(settings.top_k).values[-1]] = -math.inf
    if (top_p := float(np.float32(settings.top_p))) < 1:
        descending, order = logits.sort(descending=True)
        mass = (scaled.exp() * MASS_SCALE).long()[order].cumsum(0)
        needed = max(1, math.ceil(top_p * int(mass[-1])))
        scaled[logits < descending[int((mass < needed).sum())]] = -math.inf
    scaled[scaled < settings.log_min_p] = -math.inf
    noise = gumbel_noise(settings.noise_key, position, len(logits))
    return int((scaled + noise).argmax()), scaled


def gumbel_noise(key: int, position: int, vocab_size: int) -> Tensor:
    """Noise for each token id that depends on nothing but these arguments."""
    step = _mix(np.array([position], dtype=np.uint32))
    first = _mix(step ^ np.uint32(key & 0xFFFFFFFF))
    second = _mix(step + np.uint32(key >> 32))
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ first) + second)
    # Small values give large noise, since floats are densest there and the winners come from there.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _mix(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A bijection of 32-bit words, with the multipliers of MurmurHash3's finaliser."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return (words ^ (words >> 16)).astype(np.uint32, copy=False)


def _score(record: Int32Array, logits: Tensor, token: int, alternatives: int) -> None:
    logprobs = logits.log_softmax(0)
    floats = record.view(np.float32)
    floats[layout.LOGPROB] = logprobs[token]
    record[layout.RANK] = 1 + (logits > logits[token]).sum()
    if alternatives:
        best = logits.argsort(descending=True, stable=True)[:alternatives]
        best = best[logits[best] > -math.inf]
        record[layout.TOP_IDS :][: len(best)] = best.numpy()
        floats[layout.TOP_LOGPROBS :][: len(best)] = logprobs[best].numpy()

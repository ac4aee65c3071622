"""Each slot's settings, bias and token counts, kept on the device."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.sampler.rows import SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton import layout as at

Upload = Callable[[NDArray[Any]], Tensor]
"""Copies an array to the device without waiting for it."""


class SlotStates:
    def __init__(self, slots: int, padded_vocab: int, device: torch.device, upload: Upload) -> None:
        self._marks_at: int = at.SETTING_WORDS.value
        self._bias_at = self._marks_at + padded_vocab
        self._width = self._bias_at + padded_vocab
        self._upload = upload
        self.words = torch.zeros(slots, self._width, dtype=torch.int32, device=device)

    def replace(self, setups: Iterable[SlotSetup]) -> None:
        """Wipe the slots and write their non-zero words. Any number takes the same few launches."""
        slots, places = [], []
        words: list[int] = []
        for setup in setups:
            state = self._sparse_state(setup)
            slots.append(setup.slot)
            places += [setup.slot * self._width + place for place in state]
            words += state.values()
        self.words.index_fill_(0, self._upload(np.array(slots, np.int64)), 0)
        changes = self._upload(np.array([places, words], np.int64))
        self.words.view(-1).scatter_(0, changes[0], changes[1].int())

    def _sparse_state(self, setup: SlotSetup) -> dict[int, int]:
        settings = setup.settings
        marks = Counter(setup.output)
        for flag, tokens in (
            (at.IN_PROMPT, set(setup.prompt)),
            (at.STOPS, settings.stop_token_ids),
        ):
            marks.update(dict.fromkeys(tokens, flag.value))
        return (
            _setting_words(settings)
            | {self._marks_at + token: mark for token, mark in marks.items()}
            | {self._bias_at + token: _float_bits(bias) for token, bias in settings.bias}
        )


def _setting_words(settings: Settings) -> dict[int, int]:
    low, high = np.array([settings.noise_key], "<u8").view("<i4").tolist()
    # As the kernels will see it: a top_p just below 1 rounds to 1.
    filters = settings.top_k > 0 or np.float32(settings.top_p) < 1
    return {
        at.INVERSE_TEMPERATURE.value: _float_bits(settings.inverse_temperature),
        at.TOP_P.value: _float_bits(settings.top_p),
        at.LOG_MIN_P.value: _float_bits(settings.log_min_p),
        at.REPETITION.value: _float_bits(settings.repetition_penalty),
        at.PRESENCE.value: _float_bits(settings.presence_penalty),
        at.FREQUENCY.value: _float_bits(settings.frequency_penalty),
        at.NOISE_LOW.value: low,
        at.NOISE_HIGH.value: high,
        at.TOP_K.value: settings.top_k,
        at.FILTERS.value: bool(filters and settings.temperature),
        at.PENALISED.value: settings.has_penalties,
        at.BIASED.value: bool(settings.bias),
        at.PROCESSED.value: settings.processed_logprobs,
    }


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))

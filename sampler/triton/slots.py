"""Each slot's settings, bias and token counts, kept on the device."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.sampler.rows import Int32Array, SlotSetup
from headrace.sampler.settings import Settings
from headrace.sampler.triton import layout as at

Upload = Callable[[NDArray[Any]], Tensor]
"""Copies an array to the device without waiting for it."""

# In the order of `layout.py`: six floats, the noise key, and four ints.
_SETTINGS = struct.Struct("<6fQ4i")
_SETTING_PLACES = np.arange(_SETTINGS.size // 4)
# Slots are written in groups, so that many long prompts in one step do not make one huge upload.
_GROUP_TOKENS = 1 << 16


class SlotStates:
    def __init__(self, slots: int, padded_vocab: int, device: torch.device, upload: Upload) -> None:
        self._marks_at: int = at.SETTING_WORDS.value
        self._bias_at = self._marks_at + padded_vocab
        self._width = self._bias_at + padded_vocab
        self._upload = upload
        self.words = torch.zeros(slots, self._width, dtype=torch.int32, device=device)
        self._flat_words = self.words.view(-1)

    def replace(self, setups: Iterable[SlotSetup]) -> None:
        group: list[SlotSetup] = []
        tokens = 0
        for setup in setups:
            if tokens >= _GROUP_TOKENS:
                self._write(group)
                group, tokens = [], 0
            group.append(setup)
            tokens += len(setup.prompt) + len(setup.output) + len(setup.settings.bias)
        if group:
            self._write(group)

    def _write(self, setups: Collection[SlotSetup]) -> None:
        """One upload and at most three launches. The device counts the tokens, not the host."""
        slots = np.array([setup.slot for setup in setups], np.int64)
        prompts = [self._places(s.slot, self._marks_at, s.prompt) for s in setups]
        places, amounts = zip(*(pair for s in setups for pair in self._additions(s)), strict=True)
        added = sum(map(len, places))
        # One word fills up the last int64 if the amounts are odd in number.
        paired = np.concatenate([*amounts, np.zeros(added % 2, np.int32)]).view(np.int64)
        sent = self._upload(np.concatenate([slots, *prompts, *places, paired]))
        sizes = [len(slots), sum(map(len, prompts)), added, len(paired)]
        wiped, in_prompt, targets, words = sent.split_with_sizes(sizes)

        self.words.index_fill_(0, wiped, 0)
        if len(in_prompt):
            self._flat_words.index_fill_(0, in_prompt, at.IN_PROMPT.value)
        self._flat_words.scatter_add_(0, targets, words.view(torch.int32))

    def _additions(self, setup: SlotSetup) -> Iterator[tuple[NDArray[np.int64], Int32Array]]:
        """Places in the states, and what to add at each."""
        slot, settings = setup.slot, setup.settings
        yield slot * self._width + _SETTING_PLACES, _setting_words(settings)
        for tokens, mark in ((setup.output, 1), (settings.stop_token_ids, at.STOPS.value)):
            if len(tokens):
                marks = np.full(len(tokens), mark, np.int32)
                yield self._places(slot, self._marks_at, tokens), marks
        if bias := dict(settings.bias):
            bits = np.fromiter(bias.values(), np.float32, len(bias)).view(np.int32)
            yield self._places(slot, self._bias_at, bias), bits

    def _places(self, slot: int, first: int, tokens: Collection[int]) -> NDArray[np.int64]:
        places = np.fromiter(tokens, np.int64, len(tokens))
        places += slot * self._width + first
        return places


def _setting_words(settings: Settings) -> Int32Array:
    packed = _SETTINGS.pack(
        settings.inverse_temperature,
        settings.top_p,
        settings.log_min_p,
        settings.repetition_penalty,
        settings.presence_penalty,
        settings.frequency_penalty,
        settings.noise_key,
        settings.top_k,
        settings.has_penalties,
        bool(settings.bias),
        settings.processed_logprobs,
    )
    return np.frombuffer(packed, np.int32)

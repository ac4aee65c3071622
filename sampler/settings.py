"""A request's parameters as the kernels take them: every value set, and checked against a model."""

import hashlib
import math
import secrets
from dataclasses import dataclass, replace

from headrace.checks import check_token_ids
from headrace.sampler.params import SamplingParams

_NO_TOKENS: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    temperature: float = 1.0
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    noise_key: int = 0
    """64 bits that, with the position and the token id, decide the Gumbel noise."""
    bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    processed_logprobs: bool = False

    @property
    def inverse_temperature(self) -> float:
        """0 stands for greedy. The cap keeps the value finite in float32."""
        return min(1 / self.temperature, 1e30) if self.temperature else 0.0

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p else -math.inf

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


def settings_for_choices(
    params: SamplingParams, defaults: SamplingParams, eos_token_ids: frozenset[int], vocab_size: int
) -> list[Settings]:
    """Settings for each of the request's `n` choices, which differ only in their noise."""
    bias = params.logit_bias or {}
    check_token_ids("logit_bias", bias, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    top_k = _first_set(params.top_k, defaults.top_k, 0)
    stop_token_ids = _NO_TOKENS if params.ignore_eos and not params.format_field else eos_token_ids
    # Otherwise requests share one set, which stays in the processor's cache from step to step.
    if params.stop_token_ids:
        stop_token_ids = stop_token_ids.union(params.stop_token_ids)
    # An unseeded request gets a seed too, so that a preemption cannot change its tokens.
    seed = secrets.randbits(64) if params.seed is None else params.seed
    bias_items = tuple(bias.items())
    return [
        Settings(
            temperature=_first_set(params.temperature, defaults.temperature, 1.0),
            top_k=int(top_k) if 0 < top_k < vocab_size else 0,
            top_p=_first_set(params.top_p, defaults.top_p, 1.0),
            min_p=_first_set(params.min_p, defaults.min_p, 0.0),
            repetition_penalty=_first_set(
                params.repetition_penalty, defaults.repetition_penalty, 1.0
            ),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            noise_key=_noise_key(seed, choice),
            bias=bias_items,
            stop_token_ids=stop_token_ids,
            processed_logprobs=params.processed_logprobs,
        )
        for choice in range(params.n)
    ]


def reseeded(choices: list[Settings]) -> list[Settings]:
    """For another prompt of an unseeded batch. The bias may be large, and stays shared."""
    return [replace(settings, noise_key=secrets.randbits(64)) for settings in choices]


def _first_set(asked: float | None, models_own: float | None, neutral: float) -> float:
    return next(value for value in (asked, models_own, neutral) if value is not None)


def _noise_key(seed: int, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed:x}/{choice}".encode(), digest_size=8).digest())

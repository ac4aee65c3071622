"""The Gumbel noise of `reference.gumbel_noise`, from the same bits."""

import triton
import triton.language as tl

from headrace.sampler.triton.layout import NOISE_HIGH, NOISE_LOW


@triton.jit
def gumbel_noise(state: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    step = _mix(_unsigned(position))
    first = _mix(step ^ _unsigned(tl.load(state + NOISE_LOW)))
    second = _mix(step + _unsigned(tl.load(state + NOISE_HIGH)))
    bits = _mix(_mix(_unsigned(tokens) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform), which Triton lacks: the ratio makes up for the rounding of `rest`.
    rest = 1 - uniform
    exponential = tl.where(rest == 1, uniform, tl.log(rest) * uniform / (rest - 1))
    return -tl.log(exponential)


@triton.jit
def _unsigned(words: tl.tensor) -> tl.tensor:
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)

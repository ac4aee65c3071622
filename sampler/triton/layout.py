"""Where the kernels find things. All of it is constexpr, the only kind of global they may read."""

import numpy as np
import triton
import triton.language as tl

from headrace.sampler import rows

# A row of logits is split into tiles, one for each program, so that one row fills a GPU.
TILE = tl.constexpr(2048)
# The peak of each chunk is kept, which lets later kernels skip most of the row.
CHUNK = tl.constexpr(64)
# How many candidates for a row's cut-off can be listed. With more, the row itself is searched.
LIST = tl.constexpr(8192)

IMPOSSIBLE = tl.constexpr(float("-inf"))
LEAST_POSSIBLE = tl.constexpr(float(np.finfo(np.float32).min))
BROKEN = tl.constexpr(float("inf"))
"""The peak of a row that holds a NaN or plus infinity."""

# A row's request, as `rows.pack_rows` writes it.
SLOT, POSITION, TARGET, ALTERNATIVES, BAN_STOP_TOKENS, MASK, ROW_WORDS = map(tl.constexpr, range(7))
DRAW, PADDING = tl.constexpr(rows.DRAW), tl.constexpr(-2)
PADDING_ROW: tuple[int, ...] = (0, 0, PADDING.value, rows.NO_LOGPROBS, 0, -1)
"""Fills a batch up. Its logits are not read, its record is not written, and no slot changes."""

# A slot's state is int32 words: these settings, then each token's marks, then each token's bias.
INVERSE_TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, PRESENCE, FREQUENCY = map(tl.constexpr, range(6))
NOISE_LOW, NOISE_HIGH, TOP_K, PENALISED, BIASED, PROCESSED = map(tl.constexpr, range(6, 12))
SETTING_WORDS = tl.constexpr(32)
# Marks are two flags, above the number of times that the token was generated.
IN_PROMPT, STOPS, COUNT = map(tl.constexpr, (1 << 30, 1 << 29, (1 << 29) - 1))

# What one kernel leaves for the next about a row: float32 bounds and int64 tallies.
PEAK, FLOOR, CUTOFF, DEPTH_SCALE, BOUND_WORDS = map(tl.constexpr, range(5))
CANDIDATES, BEST, EDGE = map(tl.constexpr, range(3))
# Only for a row that is weighed: see `weigh.py`. The last three are of the tokens on its edge.
PARTS_DONE, NEEDED_MASS, SURE_MASS, LOWEST_KEY, HIGHEST_KEY, BEST_ON_EDGE, TALLY_WORDS = map(
    tl.constexpr, range(3, 10)
)
TALLY_BLOCK = tl.constexpr(triton.next_power_of_2(TALLY_WORDS.value))

TOKEN, FAILED, RANK, LOGPROB = map(tl.constexpr, (rows.TOKEN, rows.FAILED, rows.RANK, rows.LOGPROB))
TOP_IDS, TOP_LOGPROBS = tl.constexpr(rows.TOP_IDS), tl.constexpr(rows.TOP_LOGPROBS)
RECORD_WORDS = tl.constexpr(rows.RECORD_WORDS)
RECORD_BLOCK = tl.constexpr(triton.next_power_of_2(rows.RECORD_WORDS))


@triton.jit
def state_of(states: tl.tensor, row: tl.tensor, padded: tl.tensor) -> tl.tensor:
    return states + tl.load(row + SLOT).to(tl.int64) * (SETTING_WORDS + 2 * padded)


@triton.jit
def load_float(words: tl.tensor) -> tl.tensor:
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def is_usable(peak: tl.tensor) -> tl.tensor:
    return (peak > IMPOSSIBLE) & (peak < BROKEN)

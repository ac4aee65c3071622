"""First pass over the vocabulary: bias, bans, the grammar's mask and penalties."""

import triton
import triton.language as tl

from headrace.sampler.triton import layout as at
from headrace.sampler.triton.layout import CHUNK, IMPOSSIBLE, TILE, load_float, state_of


@triton.jit
def adjust_tiles(
    logits: tl.tensor,  # [rows, stride]
    stride: tl.tensor,
    rows: tl.tensor,
    states: tl.tensor,
    masks: tl.tensor,  # [masked rows, ceil(vocab / 32)]
    adjusted: tl.tensor,  # out: [rows, padded]
    peaks: tl.tensor,  # out: [rows, padded / CHUNK]
    vocab: tl.tensor,
    padded: tl.tensor,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = rows + index * at.ROW_WORDS
    if tl.load(row + at.TARGET) == at.PADDING:
        return

    tokens = tile * TILE + tl.arange(0, TILE)
    raw = tl.load(logits + index * stride + tokens, tokens < vocab, IMPOSSIBLE).to(tl.float32)

    values = raw
    if tl.load(row + at.TARGET) == at.DRAW:
        state = state_of(states, row, padded)
        marks = state + at.SETTING_WORDS + tokens
        if tl.load(state + at.BIASED) != 0:
            values += load_float(marks + padded)
        if tl.load(row + at.BAN_STOP_TOKENS) != 0:
            values = tl.where((tl.load(marks) & at.STOPS) != 0, IMPOSSIBLE, values)
        mask = tl.load(row + at.MASK).to(tl.int64)
        if mask >= 0:
            words = tl.load(masks + mask * ((vocab + 31) // 32) + tokens // 32, tokens < vocab, 0)
            values = tl.where(((words >> (tokens % 32)) & 1) != 0, values, IMPOSSIBLE)
        if tl.load(state + at.PENALISED) != 0:
            values = _penalise(values, tl.load(marks), state)
    tl.store(adjusted + index * padded + tokens, values)

    # A GPU's maximum ignores NaN, and a mask must not hide one.
    flagged = tl.reshape(tl.where(raw < at.BROKEN, values, at.BROKEN), (TILE // CHUNK, CHUNK))
    chunks = tile * (TILE // CHUNK) + tl.arange(0, TILE // CHUNK)
    tl.store(peaks + index * (padded // CHUNK) + chunks, tl.max(flagged, 1))


@triton.jit
def _penalise(logits: tl.tensor, marks: tl.tensor, state: tl.tensor) -> tl.tensor:
    counts, repetition = marks & at.COUNT, load_float(state + at.REPETITION)
    repeated = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
    logits = tl.where((marks & (at.IN_PROMPT | at.COUNT)) != 0, repeated, logits)
    cost = load_float(state + at.FREQUENCY) * counts + load_float(state + at.PRESENCE)
    return tl.where(counts > 0, logits - cost, logits)

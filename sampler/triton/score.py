"""Logprobs, ranks and top alternatives: each tile's share, then the row's."""

import triton
import triton.language as tl

from headrace.sampler.params import MAX_TOP_LOGPROBS
from headrace.sampler.triton import layout as at
from headrace.sampler.triton.draw import processed
from headrace.sampler.triton.layout import IMPOSSIBLE, TILE, load_float, state_of
from headrace.sampler.triton.order import NOBODY, from_key, to_entry, token_of

# A tile's summary is float32 words. Its leaders are its best entries.
TILE_PEAK, TILE_TOTAL, TILE_ABOVE, OWN_LOGIT, SUMMARY_WORDS = map(tl.constexpr, range(5))
LEADERS = tl.constexpr(triton.next_power_of_2(MAX_TOP_LOGPROBS))


@triton.jit
def score_tiles(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    states: tl.tensor,
    adjusted: tl.tensor,
    bounds: tl.tensor,
    records: tl.tensor,
    summaries: tl.tensor,  # out: [rows, tiles, SUMMARY_WORDS]
    leaders: tl.tensor,  # out: [rows, tiles, LEADERS]
    vocab: tl.tensor,
    padded: tl.tensor,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, record = rows + index * at.ROW_WORDS, records + index * at.RECORD_WORDS
    alternatives = tl.load(row + at.ALTERNATIVES)
    if (alternatives < 0) | (tl.load(record + at.FAILED) != 0):
        return

    state = state_of(states, row, padded)
    tokens, token = tile * TILE + tl.arange(0, TILE), tl.load(record + at.TOKEN)
    if (tl.load(row + at.TARGET) == at.DRAW) & (tl.load(state + at.PROCESSED) != 0):
        values = tl.load(adjusted + index * padded + tokens)
        own = tl.load(adjusted + index * padded + token)
        if load_float(state + at.INVERSE_TEMPERATURE) != 0:
            peak = tl.load(bounds + index * at.BOUND_WORDS + at.PEAK)
            cutoff = tl.load(bounds + index * at.BOUND_WORDS + at.CUTOFF)
            values, own = (
                processed(values, peak, cutoff, state),
                processed(own, peak, cutoff, state),
            )
    else:
        raw = logits + index * stride
        values = tl.load(raw + tokens, tokens < vocab, IMPOSSIBLE).to(tl.float32)
        own = tl.load(raw + token).to(tl.float32)

    place = index * tl.num_programs(1) + tile
    summary = summaries + place * SUMMARY_WORDS
    tile_peak = tl.maximum(tl.max(values, 0), at.LEAST_POSSIBLE)
    tl.store(summary + TILE_PEAK, tile_peak)
    tl.store(summary + TILE_TOTAL, tl.sum(tl.exp(values - tile_peak), 0))
    tl.store(summary + TILE_ABOVE, tl.sum((values > own).to(tl.float32), 0))
    tl.store(summary + OWN_LOGIT, own)
    entries = to_entry(values, tokens)
    for rank in range(alternatives):
        best = tl.max(entries, 0)
        tl.store(leaders + place * LEADERS + rank, best)
        entries = tl.where(entries == best, NOBODY, entries)


@triton.jit
def score_rows(
    rows: tl.tensor,
    summaries: tl.tensor,
    leaders: tl.tensor,
    records: tl.tensor,  # in and out
    tiles: tl.tensor,
    tile_block: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    record = records + index * at.RECORD_WORDS
    alternatives = tl.load(rows + index * at.ROW_WORDS + at.ALTERNATIVES)
    if (alternatives < 0) | (tl.load(record + at.FAILED) != 0):
        return

    tile = tl.arange(0, tile_block)
    places, present = index * tiles + tile, tile < tiles
    summary = summaries + places * SUMMARY_WORDS
    peaks = tl.load(summary + TILE_PEAK, present, IMPOSSIBLE)
    peak = tl.max(peaks, 0)
    totals = tl.load(summary + TILE_TOTAL, present, 0.0) * tl.exp(peaks - peak)
    log_total = tl.log(tl.sum(totals, 0))
    own = tl.load(summaries + index * tiles * SUMMARY_WORDS + OWN_LOGIT)
    above = tl.sum(tl.load(summary + TILE_ABOVE, present, 0.0), 0)
    tl.store(record + at.LOGPROB, (own - peak - log_total).to(tl.int32, bitcast=True))
    tl.store(record + at.RANK, 1 + above.to(tl.int32))

    ranks = tl.arange(0, LEADERS)[None, :]
    written = present[:, None] & (ranks < alternatives)
    entries = tl.load(leaders + places[:, None] * LEADERS + ranks, written, NOBODY)
    for rank in range(alternatives):
        best = tl.max(tl.max(entries, 1), 0)
        logit = from_key(best >> 32)
        if logit > IMPOSSIBLE:
            tl.store(record + at.TOP_IDS + rank, token_of(best))
            logprob = logit - peak - log_total
            tl.store(record + at.TOP_LOGPROBS + rank, logprob.to(tl.int32, bitcast=True))
        entries = tl.where(entries == best, NOBODY, entries)

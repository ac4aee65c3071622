"""From adjusted logits to tokens, in three kernels.

`bound_rows` finds a floor that the cut-off cannot lie below, or has the row weighed (`weigh.py`).
`sweep_tiles` draws among the tokens that are kept for sure, and lists those that may be.
`settle_rows` finds the exact cut-off in that list, which is usually short, and draws there.
"""

import triton
import triton.language as tl

from headrace.sampler.triton import layout as at
from headrace.sampler.triton.layout import CHUNK, IMPOSSIBLE, TILE, is_usable, load_float, state_of
from headrace.sampler.triton.noise import gumbel_noise
from headrace.sampler.triton.order import (
    BLOCK,
    NOBODY,
    find_cutoff,
    from_key,
    mass,
    share_of,
    to_entry,
    to_key,
    token_of,
)
from headrace.sampler.triton.weigh import BINS, DIGITS, depth_of, depth_scale


@triton.jit
def bound_rows(
    rows: tl.tensor,
    states: tl.tensor,
    peaks: tl.tensor,
    bounds: tl.tensor,  # out
    tallies: tl.tensor,  # out
    histograms: tl.tensor,  # out
    padded: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, chunks = rows + index * at.ROW_WORDS, padded // CHUNK
    bound, tally = bounds + index * at.BOUND_WORDS, tallies + index * at.TALLY_WORDS
    if tl.load(row + at.TARGET) == at.PADDING:
        tl.store(bound + at.DEPTH_SCALE, 0.0)
        return

    state = state_of(states, row, padded)
    peaks += index * chunks
    highest = tl.full((BLOCK,), IMPOSSIBLE, tl.float32)
    for start in range(0, chunks, BLOCK):
        places = start + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.load(peaks + places, places < chunks, IMPOSSIBLE))
    peak = tl.max(highest, 0)

    floor, scale = tl.full((), at.LEAST_POSSIBLE, tl.float32), tl.zeros((), tl.float32)
    # Unless the row is weighed, all depths are 0: on an edge of 0, or kept for sure by one of 1.
    edge = tl.full((), 1, tl.int32)
    if (tl.load(row + at.TARGET) == at.DRAW) & is_usable(peak):
        inverse_temperature = load_float(state + at.INVERSE_TEMPERATURE)
        top_k, top_p = tl.load(state + at.TOP_K), load_float(state + at.TOP_P)
        if inverse_temperature == 0:
            floor = peak
        elif top_k > 0:
            # k chunks reach the k-th highest peak, so the k-th best logit is no lower.
            floor = find_cutoff(peaks, chunks, floor, peak, top_k, peak, inverse_temperature, False)
            edge = tl.zeros_like(edge)
        elif top_p < 1:
            edge = tl.zeros_like(edge)
            scale = depth_scale(top_p, inverse_temperature, padded)
            tl.store(histograms + index * (DIGITS * BINS) + tl.arange(0, DIGITS * BINS), 0)

    tl.store(bound + at.PEAK, peak)
    tl.store(bound + at.FLOOR, floor)
    tl.store(bound + at.DEPTH_SCALE, scale)
    words = tl.arange(0, at.TALLY_BLOCK)
    is_maximum = (words == at.BEST) | (words == at.BEST_ON_EDGE) | (words == at.HIGHEST_KEY)
    starts = tl.where(is_maximum, NOBODY, tl.where(words == at.LOWEST_KEY, -NOBODY, 0))
    tl.store(tally + words, tl.where(words == at.EDGE, edge, starts), words < at.TALLY_WORDS)


@triton.jit
def sweep_tiles(
    rows: tl.tensor,
    states: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    bounds: tl.tensor,
    tallies: tl.tensor,  # in and out
    listed_logits: tl.tensor,  # out: [rows, LIST]
    listed_tokens: tl.tensor,  # out: [rows, LIST]
    padded: tl.tensor,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, tally = rows + index * at.ROW_WORDS, tallies + index * at.TALLY_WORDS
    bound = bounds + index * at.BOUND_WORDS
    peak, floor = tl.load(bound + at.PEAK), tl.load(bound + at.FLOOR)
    scale, edge = tl.load(bound + at.DEPTH_SCALE), tl.load(tally + at.EDGE).to(tl.int32)
    if (tl.load(row + at.TARGET) != at.DRAW) | ~is_usable(peak):
        return

    peaks += index * (padded // CHUNK)
    tile_peak = tl.max(tl.load(peaks + tile * (TILE // CHUNK) + tl.arange(0, TILE // CHUNK)), 0)
    if (tile_peak < floor) | (depth_of(tile_peak, peak, scale) > edge):
        return

    state, tokens = state_of(states, row, padded), tile * TILE + tl.arange(0, TILE)
    wanted = tl.load(peaks + tokens // CHUNK) >= floor
    logits = tl.load(adjusted + index * padded + tokens, wanted, IMPOSSIBLE)
    depths = depth_of(logits, peak, scale)
    listed = (logits >= floor) & (depths == edge)
    count = tl.sum(listed.to(tl.int32), 0)
    if count > 0:
        # Tiles land in any order. Nothing that follows depends on it.
        first = tl.atomic_add(tally + at.CANDIDATES, count.to(tl.int64), sem="relaxed")
        places = first.to(tl.int32) + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(listed_logits + index * at.LIST + places, logits, listed & (places < at.LIST))
        tl.store(listed_tokens + index * at.LIST + places, tokens, listed & (places < at.LIST))

    # Under top-k no token is kept for sure.
    if (edge > 0) | (scale != 0):
        entries = _entries(logits, tokens, peak, floor, row, state)
        best = tl.max(tl.where(depths < edge, entries, NOBODY), 0)
        tl.atomic_max(tally + at.BEST, best, sem="relaxed")
        if count > 0:
            lowest = to_key(tl.min(tl.where(listed, logits, peak), 0))
            highest = to_key(tl.max(tl.where(listed, logits, IMPOSSIBLE), 0))
            best_on_edge = tl.max(tl.where(listed, entries, NOBODY), 0)
            tl.atomic_min(tally + at.LOWEST_KEY, lowest.to(tl.int64), sem="relaxed")
            tl.atomic_max(tally + at.HIGHEST_KEY, highest.to(tl.int64), sem="relaxed")
            tl.atomic_max(tally + at.BEST_ON_EDGE, best_on_edge, sem="relaxed")


@triton.jit
def settle_rows(
    rows: tl.tensor,
    states: tl.tensor,  # in and out
    adjusted: tl.tensor,
    bounds: tl.tensor,  # in and out
    tallies: tl.tensor,
    listed_logits: tl.tensor,
    listed_tokens: tl.tensor,
    records: tl.tensor,  # out
    last_tokens: tl.tensor,  # out: [slots]
    padded: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, tally = rows + index * at.ROW_WORDS, tallies + index * at.TALLY_WORDS
    if tl.load(row + at.TARGET) == at.PADDING:
        return

    bound, state = bounds + index * at.BOUND_WORDS, state_of(states, row, padded)
    peak, cutoff = tl.load(bound + at.PEAK), tl.load(bound + at.FLOOR)
    target, best = tl.load(row + at.TARGET), tl.load(tally + at.BEST)

    count, ceiling = tl.load(tally + at.CANDIDATES).to(tl.int32), peak
    if tl.load(bound + at.DEPTH_SCALE) != 0:
        cutoff = from_key(tl.load(tally + at.LOWEST_KEY))
        ceiling = from_key(tl.load(tally + at.HIGHEST_KEY))
        if cutoff == ceiling:
            # Ties are kept together, so there is nothing to search, however many they are.
            best = tl.maximum(best, tl.load(tally + at.BEST_ON_EDGE))
            count = tl.zeros_like(count)

    if count > 0:
        listed, needed = tl.where(count <= at.LIST, count, 0), tl.load(tally + at.NEEDED_MASS)
        if listed > 0:
            logits = listed_logits + index * at.LIST
            needed -= tl.load(tally + at.SURE_MASS)
        else:
            logits = adjusted + index * padded
            count = padded
        cutoff = _cut(logits, count, cutoff, ceiling, needed, peak, state)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            values = tl.load(logits + places, places < count, IMPOSSIBLE)
            ids = tl.load(listed_tokens + index * at.LIST + places, places < listed, 0)
            entries = _entries(values, tl.where(listed > 0, ids, places), peak, cutoff, row, state)
            best = tl.maximum(best, tl.max(entries, 0))
    tl.store(bound + at.CUTOFF, cutoff)

    # A failed row still gives a valid id: the next forward uses it before the host can look.
    token = tl.where(is_usable(peak), tl.where(target == at.DRAW, token_of(best), target), 0)
    if target == at.DRAW:
        tl.store(last_tokens + tl.load(row + at.SLOT), token)
        tl.atomic_add(state + at.SETTING_WORDS + token, 1, sem="relaxed")
    words = tl.arange(0, at.RECORD_BLOCK)
    record = tl.where((words >= at.TOP_IDS) & (words < at.TOP_LOGPROBS), -1, 0)
    record = tl.where(words == at.TOKEN, token, record)
    record = tl.where(words == at.FAILED, tl.where(is_usable(peak), 0, 1), record)
    tl.store(records + index * at.RECORD_WORDS + words, record, words < at.RECORD_WORDS)


@triton.jit
def processed(logits: tl.tensor, peak: tl.tensor, cutoff: tl.tensor, state: tl.tensor) -> tl.tensor:
    """The logits after temperature, top-k, top-p and min-p."""
    scaled = (logits - peak) * load_float(state + at.INVERSE_TEMPERATURE)
    kept = (logits >= cutoff) & (scaled >= load_float(state + at.LOG_MIN_P))
    return tl.where(kept, scaled, IMPOSSIBLE)


@triton.jit
def _entries(
    logits: tl.tensor,
    tokens: tl.tensor,
    peak: tl.tensor,
    cutoff: tl.tensor,
    row: tl.tensor,
    state: tl.tensor,
) -> tl.tensor:
    scores = logits
    if load_float(state + at.INVERSE_TEMPERATURE) != 0:
        noise = gumbel_noise(state, tl.load(row + at.POSITION), tokens)
        scores = processed(logits, peak, cutoff, state) + noise
    return to_entry(scores, tokens)


@triton.jit
def _cut(
    logits: tl.tensor,
    count: tl.tensor,
    cutoff: tl.tensor,
    ceiling: tl.tensor,
    needed: tl.tensor,  # The mass that top-p keeps of these logits, if the row was weighed.
    peak: tl.tensor,
    state: tl.tensor,
) -> tl.tensor:
    """Raise the cut-off to top-k's, and then to top-p's."""
    inverse_temperature = load_float(state + at.INVERSE_TEMPERATURE)
    top_k, top_p = tl.load(state + at.TOP_K), load_float(state + at.TOP_P)
    if (top_k > 0) & (count > top_k):
        cutoff = find_cutoff(
            logits, count, cutoff, ceiling, top_k, peak, inverse_temperature, False
        )
    if (top_k > 0) & (top_p < 1):
        masses = tl.zeros((BLOCK,), tl.int64)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            values = tl.load(logits + places, places < count, IMPOSSIBLE)
            masses += tl.where(values >= cutoff, mass(values, peak, inverse_temperature), 0)
        needed = share_of(tl.sum(masses, 0), top_p)
    if top_p < 1:
        cutoff = find_cutoff(
            logits, count, cutoff, ceiling, needed, peak, inverse_temperature, True
        )
    return cutoff

"""From adjusted logits to tokens, in three kernels.

`bound_rows` finds a floor that the cut-off cannot lie below. `sweep_tiles` lists the tokens that
reach it or, in a row without top-k and top-p, draws among them at once. `settle_rows` finds the
exact cut-off in that list, which is usually short, and draws there.
"""

import triton
import triton.language as tl

from headrace.sampler.triton import layout as at
from headrace.sampler.triton.layout import CHUNK, IMPOSSIBLE, TILE, is_usable, load_float, state_of
from headrace.sampler.triton.noise import gumbel_noise
from headrace.sampler.triton.order import BLOCK, NOBODY, find_cutoff, mass, to_entry, token_of


@triton.jit
def bound_rows(
    rows: tl.tensor,
    states: tl.tensor,
    peaks: tl.tensor,
    bounds: tl.tensor,  # out
    tallies: tl.tensor,  # out
    padded: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, chunks = rows + index * at.ROW_WORDS, padded // CHUNK
    if tl.load(row + at.TARGET) == at.PADDING:
        return

    state = state_of(states, row, padded)
    peaks += index * chunks
    highest = tl.full((BLOCK,), IMPOSSIBLE, tl.float32)
    for start in range(0, chunks, BLOCK):
        places = start + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.load(peaks + places, places < chunks, IMPOSSIBLE))
    peak = tl.max(highest, 0)

    floor = tl.full((), at.LEAST_POSSIBLE, tl.float32)
    if (tl.load(row + at.TARGET) == at.DRAW) & is_usable(peak):
        inverse_temperature = load_float(state + at.INVERSE_TEMPERATURE)
        top_k, top_p = tl.load(state + at.TOP_K), load_float(state + at.TOP_P)
        if inverse_temperature == 0:
            floor = peak
        elif top_k > 0:
            # k chunks reach the k-th highest peak, so the k-th best logit is no lower.
            floor = find_cutoff(peaks, chunks, floor, peak, top_k, inverse_temperature, False)
        elif top_p < 1:
            # Even a whole row of tokens this light weighs less than the part that is cut away.
            light = tl.log(0.5 * (1 - top_p) / padded)
            floor = tl.maximum(floor, peak + light / inverse_temperature)

    tl.store(bounds + index * at.BOUND_WORDS + at.PEAK, peak)
    tl.store(bounds + index * at.BOUND_WORDS + at.FLOOR, floor)
    tl.store(tallies + index * at.TALLY_WORDS + at.CANDIDATES, 0)
    tl.store(tallies + index * at.TALLY_WORDS + at.LIGHT_MASS, 0)
    tl.store(tallies + index * at.TALLY_WORDS + at.BEST, NOBODY)


@triton.jit
def sweep_tiles(
    rows: tl.tensor,
    states: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    bounds: tl.tensor,
    tallies: tl.tensor,  # in and out
    listed_logits: tl.tensor,  # out: [rows, padded]
    listed_tokens: tl.tensor,  # out: [rows, padded]
    padded: tl.tensor,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, tally = rows + index * at.ROW_WORDS, tallies + index * at.TALLY_WORDS
    peak = tl.load(bounds + index * at.BOUND_WORDS + at.PEAK)
    floor = tl.load(bounds + index * at.BOUND_WORDS + at.FLOOR)
    if (tl.load(row + at.TARGET) != at.DRAW) | ~is_usable(peak):
        return

    state = state_of(states, row, padded)
    filters = tl.load(state + at.FILTERS) != 0
    # Without top-k before it, top-p needs the mass of every token.
    weighs_all = filters & (tl.load(state + at.TOP_K) == 0)
    peaks += index * (padded // CHUNK)
    tile_peak = tl.max(tl.load(peaks + tile * (TILE // CHUNK) + tl.arange(0, TILE // CHUNK)), 0)
    lightest_read = tl.where(weighs_all, IMPOSSIBLE, floor)
    if tile_peak < lightest_read:
        return

    tokens = tile * TILE + tl.arange(0, TILE)
    wanted = tl.load(peaks + tokens // CHUNK) >= lightest_read
    logits = tl.load(adjusted + index * padded + tokens, wanted, IMPOSSIBLE)
    if filters:
        listed = logits >= floor
        ones = listed.to(tl.int32)
        # Tiles land in any order. Nothing that follows depends on it.
        first = tl.atomic_add(tally + at.CANDIDATES, tl.sum(ones, 0).to(tl.int64), sem="relaxed")
        start, places = index * padded + first, tl.cumsum(ones, 0) - 1
        tl.store(listed_logits + start + places, logits, listed)
        tl.store(listed_tokens + start + places, tokens, listed)
        if weighs_all:
            masses = mass(logits, peak, load_float(state + at.INVERSE_TEMPERATURE))
            light = tl.sum(tl.where(listed, 0, masses), 0)
            tl.atomic_add(tally + at.LIGHT_MASS, light, sem="relaxed")
    else:
        best = _best_entry(logits, tokens, peak, floor, row, state)
        tl.atomic_max(tally + at.BEST, best, sem="relaxed")


@triton.jit
def settle_rows(
    rows: tl.tensor,
    states: tl.tensor,  # in and out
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

    count = tl.load(tally + at.CANDIDATES).to(tl.int32)
    if count > 0:
        logits, tokens = listed_logits + index * padded, listed_tokens + index * padded
        cutoff = _cut(logits, count, cutoff, peak, tl.load(tally + at.LIGHT_MASS), state)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            values = tl.load(logits + places, places < count, IMPOSSIBLE)
            ids = tl.load(tokens + places, places < count, 0)
            best = tl.maximum(best, _best_entry(values, ids, peak, cutoff, row, state))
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
def _best_entry(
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
    return tl.max(to_entry(scores, tokens), 0)


@triton.jit
def _cut(
    logits: tl.tensor,
    count: tl.tensor,
    cutoff: tl.tensor,
    peak: tl.tensor,
    light_mass: tl.tensor,
    state: tl.tensor,
) -> tl.tensor:
    """Raise the cut-off to top-k's, and then to top-p's."""
    inverse_temperature = load_float(state + at.INVERSE_TEMPERATURE)
    top_k, top_p = tl.load(state + at.TOP_K), load_float(state + at.TOP_P)
    if (top_k > 0) & (count > top_k):
        cutoff = find_cutoff(logits, count, cutoff, peak, top_k, inverse_temperature, False)
    if top_p < 1:
        masses = tl.zeros((BLOCK,), tl.int64)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            values = tl.load(logits + places, places < count, IMPOSSIBLE)
            masses += tl.where(values >= cutoff, mass(values, peak, inverse_temperature), 0)
        total = light_mass + tl.sum(masses, 0)
        needed = tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
        cutoff = find_cutoff(logits, count, cutoff, peak, needed, inverse_temperature, True)
    return cutoff

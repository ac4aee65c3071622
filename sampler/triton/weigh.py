"""Closes in on the cut-off of top-p without top-k, which may lie among any number of tokens.

A token's depth is its distance below the row's peak, as an integer of two digits. Each of two
rounds adds up the mass at every value of one digit, and picks the value at which the mass from the
peak down reaches top-p's share. That gives the edge, the depth of the cut-off. Tokens above the
edge are kept for sure, so only those on it are left to search.

A higher logit is never deeper and masses are integers, so no rounding here can move the cut-off.
"""

import triton
import triton.language as tl

from headrace.sampler.triton import layout as at
from headrace.sampler.triton.layout import CHUNK, IMPOSSIBLE, TILE, load_float, state_of
from headrace.sampler.triton.order import mass, share_of

DIGITS, DIGIT_BITS = tl.constexpr(2), tl.constexpr(10)
BINS = tl.constexpr(1 << DIGIT_BITS.value)
DEEPEST = tl.constexpr(BINS.value**DIGITS.value - 1)
# Depths spread over no more logits than this, or a huge temperature would give all tokens one.
WIDEST_SPAN = tl.constexpr(256.0)


@triton.jit
def depth_scale(top_p: tl.tensor, inverse_temperature: tl.tensor, padded: tl.tensor) -> tl.tensor:
    # Even a whole row of tokens this light weighs less than the part that is cut away.
    light = tl.log(0.5 * (1 - top_p) / padded)
    return DEEPEST / tl.minimum(-light / inverse_temperature, WIDEST_SPAN)


@triton.jit
def depth_of(logits: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """In a row that is not weighed, the scale and every depth are 0."""
    return tl.minimum(tl.minimum(peak - logits, WIDEST_SPAN) * scale, DEEPEST).to(tl.int32)


@triton.jit
def weigh_parts(
    rows: tl.tensor,
    states: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    bounds: tl.tensor,
    tallies: tl.tensor,  # in and out
    histograms: tl.tensor,  # in and out: [rows, DIGITS, BINS]
    padded: tl.tensor,
    digit: tl.constexpr,
) -> None:
    """A row's programs share its tiles, and the last one to finish picks the digit."""
    index, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    bound, tally = bounds + index * at.BOUND_WORDS, tallies + index * at.TALLY_WORDS
    scale = tl.load(bound + at.DEPTH_SCALE)
    if scale == 0:
        return

    state = state_of(states, rows + index * at.ROW_WORDS, padded)
    peak, inverse_temperature = tl.load(bound + at.PEAK), load_float(state + at.INVERSE_TEMPERATURE)
    histogram = histograms + (index * DIGITS + digit) * BINS
    shift: tl.constexpr = (DIGITS - 1 - digit) * DIGIT_BITS
    edge = tl.load(tally + at.EDGE).to(tl.int32)
    for start in range(part * TILE, padded, parts * TILE):
        tokens = start + tl.arange(0, TILE)
        chunk_peaks = tl.load(peaks + index * (padded // CHUNK) + tokens // CHUNK)
        wanted = (depth_of(chunk_peaks, peak, scale) - edge) >> shift < BINS
        if tl.max(wanted.to(tl.int32), 0) != 0:
            logits = tl.load(adjusted + index * padded + tokens, wanted, IMPOSSIBLE)
            bins = (depth_of(logits, peak, scale) - edge) >> shift
            _add_masses(histogram, bins, mass(logits, peak, inverse_temperature))

    # One thread signs off for the program, so it first waits for the others. Its release and the
    # last program's acquire then put every addition before the reading of the histogram.
    tl.debug_barrier()
    if tl.atomic_add(tally + at.PARTS_DONE, 1, sem="acq_rel") + 1 == (digit + 1) * parts:
        masses = tl.load(histogram + tl.arange(0, BINS), volatile=True)
        if digit == 0:
            needed = share_of(tl.sum(masses, 0), load_float(state + at.TOP_P))
            tl.store(tally + at.NEEDED_MASS, needed)
        else:
            needed = tl.load(tally + at.NEEDED_MASS)
        sure_mass = tl.load(tally + at.SURE_MASS)
        sure = sure_mass + tl.cumsum(masses, 0) < needed
        tl.store(tally + at.EDGE, edge + (tl.sum(sure.to(tl.int32), 0) << shift))
        tl.store(tally + at.SURE_MASS, sure_mass + tl.sum(tl.where(sure, masses, 0), 0))


@triton.jit
def _add_masses(histogram: tl.tensor, bins: tl.tensor, masses: tl.tensor) -> None:
    counted = (bins >= 0) & (bins < BINS) & (masses > 0)
    # Additions to one address queue up. A tile's last bin is the one that may hold most of it:
    # all the light tokens of a peaked row, or a run of ties. So that bin gets one sum.
    last = tl.max(tl.where(counted, bins, -1), 0)
    if last >= 0:
        tl.atomic_add(histogram + bins, masses, counted & (bins < last), sem="relaxed")
        tl.atomic_add(histogram + last, tl.sum(tl.where(bins == last, masses, 0), 0), sem="relaxed")

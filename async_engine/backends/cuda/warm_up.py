"""Made-up steps that reach every kernel variant, and the most working memory a step can take."""

from collections.abc import Iterable, Iterator

import numpy as np

from headrace.cache.block_pool import blocks_for
from headrace.sampler.rows import Masks, Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import Span, Step


def warm_up_steps(
    capacity: Capacity, positions: int, vocab_size: int, token_counts: Iterable[int]
) -> Iterator[tuple[Step, Masks]]:
    """They use block 0 alone. No sequence reads the states that they leave in the slots.

    Each of `token_counts` gets a step of less than twice as many tokens, if a step can hold them.
    """
    rows = min(capacity.slots, capacity.step_tokens)
    counts = (count for count in token_counts if count < capacity.step_tokens)
    sizes = [
        (min(rows, count), min(positions, -(-count // rows)))
        for count in (capacity.step_tokens, *counts)
    ]
    for sequences, length in (*sizes, (1, 2), (1, 1)):
        slots = range(sequences)
        yield (
            Step.of(
                tuple(Span(slot, 0, (0,) * length, (0,) * blocks_for(length)) for slot in slots),
                tuple((slot + 1) * length - 1 for slot in slots),
                tuple(Row(slot, length, alternatives=1) for slot in slots),
                tuple(SlotSetup(slot, Settings()) for slot in slots),
            ),
            Masks(slots, np.full((sequences, -(-vocab_size // 32)), -1, np.int32)),
        )

"""For a runner without graphs: steps that reach every kernel, and the most working memory."""

from collections.abc import Iterator

import numpy as np

from headrace.cache.block_pool import blocks_for
from headrace.sampler.rows import Masks, Row, SlotSetup
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Capacity
from headrace.scheduling.step import Span, Step


def warm_up_steps(
    capacity: Capacity, positions: int, vocab_size: int
) -> Iterator[tuple[Step, Masks]]:
    """They use block 0 alone. No sequence reads the states that they leave in the slots."""
    rows = min(capacity.slots, capacity.step_tokens)
    largest = rows, min(positions, -(-capacity.step_tokens // rows))
    for sequences, length in (largest, (1, 2), (1, 1)):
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

"""Makes a step's grammar masks off the event loop."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from headrace.sampler.grammar import Constraint, Grammar, Place, is_lexer_error
from headrace.sampler.rows import Masks

# All streams wait for a step's masks, so it may spend only this on compiling grammars again.
_MENDING_SECONDS = 1.0


class _Row(NamedTuple):
    number: int
    grammar: Grammar
    place: Place
    """Held here, since the loop may close the grammar meanwhile."""


class MaskThread:
    def __init__(self, cores: int) -> None:
        # A quarter of the cores, since the device and the loop need the rest.
        self._threads = max(1, min(8, cores // 4))
        self._executor: LLExecutor | None = None
        # Its own limiter, so that a step never queues behind the host's other worker threads.
        self._limiter = anyio.CapacityLimiter(1)

    async def make(self, constraints: Sequence[Constraint]) -> Masks:
        """A grammar that breaks gets a mask that allows nothing, which fails its row alone."""
        self._executor = self._executor or LLExecutor(self._threads)
        make = partial(_masks_or_errors, self._executor, constraints)
        return await anyio.to_thread.run_sync(make, abandon_on_cancel=True, limiter=self._limiter)

    def close(self) -> None:
        self._executor = None  # Ends its threads.


def _masks_or_errors(executor: LLExecutor, constraints: Sequence[Constraint]) -> Masks:
    try:
        return _masks(executor, constraints)
    except Exception as error:
        if len(constraints) == 1:
            [(row, grammar, _)] = constraints
            grammar.error = repr(error)
            return Masks([row], np.zeros((1, _words(grammar.vocab_size)), np.int32))
    bits = [_masks_or_errors(executor, [each]).bits for each in constraints]
    return Masks([each.row for each in constraints], np.concatenate(bits))


def _masks(executor: LLExecutor, constraints: Sequence[Constraint]) -> Masks:
    """Blocks, and gives up the GIL once for all rows."""
    first = constraints[0].grammar
    bits = np.zeros((len(constraints), _words(first.tokenizer_size)), np.int32)
    rows = [
        _Row(number, grammar, place)
        for number, (_, grammar, _) in enumerate(constraints)
        if (place := grammar.place) and not grammar.error
    ]
    began = time.perf_counter()
    _fill(executor, [row for row in rows if not row.place.is_stranded], bits)
    _mend(executor, rows, bits)
    seconds = time.perf_counter() - began
    for compilation in {row.place.compilation for row in rows}:
        compilation.note_masks(seconds)
    bits = _cut_to(first.vocab_size, bits)
    for allowed, (_, grammar, unwanted) in zip(bits.view(np.uint32), constraints, strict=True):
        if grammar.error:
            allowed[:] = 0
        elif unwanted:
            wanted = allowed.copy()
            for token_id in unwanted:
                wanted[token_id // 32] &= ~np.uint32(1 << token_id % 32)
            if wanted.any():
                allowed[:] = wanted
    return Masks([each.row for each in constraints], bits)


def _fill(executor: LLExecutor, rows: list[_Row], bits: NDArray[np.int32]) -> None:
    if not rows:
        return
    matchers = [(row.place.reach(), row.number) for row in rows]
    fill_next_token_bitmask_par(executor, matchers, bits)
    for (matcher, _), (_, grammar, place) in zip(matchers, rows, strict=True):
        if not (error := matcher.get_error()):
            continue
        if place.lexer and is_lexer_error(error):
            place.compilation.discard(place.lexer)
            if place.lexer.copies > 1:
                continue
        grammar.fail(error)


def _mend(executor: LLExecutor, rows: list[_Row], bits: NDArray[np.int32]) -> None:
    """Moves rows to a new lexer one at a time, so that only a row that breaks one fails."""
    seconds_left = _MENDING_SECONDS
    # Rows with the same tokens would only break one lexer after another.
    errors: dict[object, str] = {}
    while stranded := [row for row in rows if row.place.is_stranded and not row.grammar.error]:
        for row in stranded:
            _, grammar, place = row
            compilation, path = place.compilation, (place.compilation, *place.token_ids)
            seconds = 0 if compilation.is_ready else compilation.compile_seconds
            if path in errors:
                grammar.fail(errors[path])
            elif seconds > seconds_left:
                grammar.fail("a sequence broke its lexer, and another takes too long to compile")
            else:
                seconds_left -= seconds
                matcher = place.reach()
                _fill(executor, [row], bits)
                if error := matcher.get_error():
                    errors[path] = error
                    grammar.fail(error)


def _cut_to(vocab_size: int, bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """A tokenizer may have more ids than the model has logits, and those cannot be drawn."""
    bits = np.ascontiguousarray(bits[:, : _words(vocab_size)])
    if used := vocab_size % 32:
        bits[:, -1] &= (1 << used) - 1
    return bits


def _words(tokens: int) -> int:
    return -(-tokens // 32)

"""Makes a step's grammar masks off the event loop."""

import time
from collections.abc import Sequence
from functools import partial

import anyio
import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from headrace.sampler.grammar import Constraint, Grammar
from headrace.sampler.rows import Masks

# All streams wait for a step's masks, so it may lose only this to compiling and breaking lexers.
_MENDING_SECONDS = 1.0

_Rows = dict[Grammar, int]
"""The row of the step's masks that each grammar fills."""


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
    bits = np.zeros((len(constraints), _words(first.compilation.tokenizer.vocab_size)), np.int32)
    rows = {each.grammar: row for row, each in enumerate(constraints) if not each.grammar.error}
    began = time.perf_counter()
    _fill(executor, {each: row for each, row in rows.items() if not each.is_stranded}, bits)
    _mend(executor, rows, bits)
    seconds = time.perf_counter() - began
    for compilation in {grammar.compilation for grammar in rows}:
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


def _fill(executor: LLExecutor, rows: _Rows, bits: NDArray[np.int32], alone: bool = False) -> None:
    if matchers := [(grammar.reach(), row) for grammar, row in rows.items()]:
        fill_next_token_bitmask_par(executor, matchers, bits)
    for grammar in rows:
        grammar.check_mask(alone)


def _mend(executor: LLExecutor, rows: _Rows, bits: NDArray[np.int32]) -> None:
    """Moves rows to a new lexer one at a time, so that only a request that breaks one fails."""
    seconds_left = _MENDING_SECONDS
    while stranded := [grammar for grammar in rows if grammar.is_stranded and not grammar.error]:
        for grammar in stranded:
            if grammar.error:
                continue
            if not (compilation := grammar.compilation).is_ready:
                if compilation.compile_seconds > seconds_left:
                    grammar.fail(
                        "a sequence broke its lexer, and another takes too long to compile"
                    )
                    continue
                seconds_left -= compilation.compile_seconds
            began = time.perf_counter()
            _fill(executor, {grammar: rows[grammar]}, bits, alone=True)
            if grammar.error:
                seconds_left -= time.perf_counter() - began
                for other in rows:
                    if _shares_fate(other, grammar):
                        other.error = grammar.error


def _shares_fate(grammar: Grammar, failed: Grammar) -> bool:
    """A request ends with its first failure, and the same tokens would break the next lexer."""
    is_twin = grammar.compilation is failed.compilation and grammar.token_ids == failed.token_ids
    return is_twin or grammar.request is failed.request


def _cut_to(vocab_size: int, bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """A tokenizer may have more ids than the model has logits, and those cannot be drawn."""
    bits = np.ascontiguousarray(bits[:, : _words(vocab_size)])
    if used := vocab_size % 32:
        bits[:, -1] &= (1 << used) - 1
    return bits


def _words(tokens: int) -> int:
    return -(-tokens // 32)

"""A grammar compiled once, for all requests that have it.

llguidance's `deep_copy` copies a matcher's parser, but not its lexer. That is most of a grammar's
memory, and it grows with each new mask. A mask that exceeds a limit breaks it for all copies.
"""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance does not tell a lexer's size, so the time spent on it stands in. A second of masks
# adds up to about 100 MB.
_WORN_SECONDS = 2.0
_KEPT_SECONDS = 1.0
_MOST_KEPT = 256
# All streams wait for a mask, and this much takes about a quarter of a second.
_MOST_FUEL = 2_000_000


def _limits(characters: int) -> LLParserLimits:
    """A mask may have to look at every one of thousands of labels or tools."""
    usual = LLParserLimits()
    return LLParserLimits(
        step_lexer_fuel=min(usual.step_lexer_fuel + 4 * characters, _MOST_FUEL),
        max_items_in_row=usual.max_items_in_row + characters // 16,
        step_max_items=usual.step_max_items + characters // 8,
        verbose_errors=False,  # They quote the output so far.
    )


@dataclass(slots=True)
class Lexer:
    start: LLMatcher
    """Before the first token, and only ever copied."""
    copies: int = 0
    is_broken: bool = False


class Compilation:
    def __init__(self, cache: "CompilationCache", tokenizer: LLTokenizer, text: str) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._lexer: Lexer | None = None
        self.tokenizer = tokenizer
        self.text = text
        self.compile_seconds = 0.0
        self.mask_seconds = 0.0

    @property
    def is_ready(self) -> bool:
        return self._lexer is not None

    def lexer(self) -> Lexer:
        """Unless it is ready, this compiles, which can take seconds and frees the GIL meanwhile."""
        with self._lock:
            if lexer := self._lexer:
                return lexer
            began, limits = time.thread_time(), _limits(len(self.text))
            start = LLMatcher(self.tokenizer, self.text, log_level=0, limits=limits)
            # The first mask is the costliest, and shows a grammar that nothing can satisfy.
            start.compute_bitmask()
            self.compile_seconds = time.thread_time() - began
            self._lexer = lexer = Lexer(start)
            return lexer

    def discard(self, lexer: Lexer) -> None:
        lexer.is_broken = True
        if self._lexer is lexer:
            self._cache.forget(self)
            self._lexer = None

    def note_masks(self, seconds: float) -> None:
        self.mask_seconds += seconds
        if self.mask_seconds > _WORN_SECONDS:
            self._cache.forget(self)
        else:
            self._cache.keep(self)


class CompilationCache:
    """Finds any compilation that a sequence holds, and keeps the latest small ones beyond that."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[str, Compilation] = WeakValueDictionary()
        self._kept: OrderedDict[Compilation, float] = OrderedDict()
        self._room = _KEPT_SECONDS

    def compiled(self, text: str) -> tuple[Compilation, str]:
        """With the reason why it cannot be used, if any. Callers who come at once compile once."""
        with self._lock:
            compilation = self._alive.setdefault(text, Compilation(self, self._tokenizer, text))
        error = compilation.lexer().start.get_error()
        self.keep(compilation)
        return compilation, error

    def keep(self, compilation: Compilation) -> None:
        seconds = compilation.compile_seconds + compilation.mask_seconds
        with self._lock:
            self._room += self._kept.pop(compilation, 0)
            if seconds < _KEPT_SECONDS and self._alive.get(compilation.text) is compilation:
                self._kept[compilation] = max(seconds, _KEPT_SECONDS / _MOST_KEPT)
                self._room -= self._kept[compilation]
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1]

    def forget(self, compilation: Compilation) -> None:
        """New requests compile again, and this one lasts only as long as its sequences."""
        with self._lock:
            self._room += self._kept.pop(compilation, 0)
            if self._alive.get(compilation.text) is compilation:
                del self._alive[compilation.text]

    def clear(self) -> None:
        """Kept compilations and the cache refer to each other, so neither would be freed."""
        with self._lock:
            self._alive.clear()
            self._kept.clear()
            self._room = _KEPT_SECONDS

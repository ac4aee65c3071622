"""Lets a parser read text that is still arriving as if it were all there."""

from collections.abc import Callable, Generator
from typing import TypeVar

from headrace.results import Part, PartKind

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""Yields whenever it needs a character that has not arrived. It cannot tell that it did, so no
result depends on where the text was cut."""


class Cursor:
    """Characters before the cursor are held until they are emitted or dropped."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.position = 0
        self.ended = False
        self._seen: list[str] = []
        self._shown: list[str] = []  # A hidden character is "" here.

    def add(self, text: str, hidden: bool) -> None:
        self._seen += text
        self._shown += [""] * len(text) if hidden else text

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or "" past the end."""
        while self.position + offset >= len(self._seen):
            if self.ended:
                return ""
            yield
        return self._seen[self.position + offset]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next. An empty one never does."""
        for offset, character in enumerate(literal):
            if (yield from self.peek(offset)) != character:
                return False
        return bool(literal)

    def accept(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.position += len(literal)
        return found

    def accept_start(self, literal: str) -> Reading[bool]:
        """As `accept`, but the text may end inside `literal`."""
        seen = ""
        while seen != literal and (character := (yield from self.peek(len(seen)))):
            seen += character
            if not literal.startswith(seen):
                return False
        self.position += len(seen)
        return bool(seen)

    def skip(self, wanted: Callable[[str], object] = str.isspace) -> Reading[str]:
        start = self.position
        while (character := (yield from self.peek())) and wanted(character):
            self.position += 1
        return self.since(start)

    def since(self, start: int) -> str:
        return "".join(self._seen[start : self.position])

    def emit(self, kind: PartKind) -> None:
        if text := "".join(self._shown[: self.position]):
            self.parts.append(Part(kind, text))
        self.drop()

    def drop(self) -> None:
        del self._seen[: self.position], self._shown[: self.position]
        self.position = 0

    def emit_until(self, kind: PartKind, stop: str) -> Reading[None]:
        """Emit text as it arrives, up to the character `stop`. Whitespace before it is held."""
        while True:
            ahead = self._seen[self.position :]
            last = end = self.position + (ahead.index(stop) if stop in ahead else len(ahead))
            while stop and last > self.position and self._seen[last - 1].isspace():
                last -= 1
            if last > self.position:
                self.position = last
                self.emit(kind)
                end -= last
            self.position = end
            if end < len(self._seen) or self.ended:
                return
            yield

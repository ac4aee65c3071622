"""Printing what came from the server, which must never drive the terminal."""

import re
import sys
from typing import TextIO

# Control characters other than tab and newline, and the marks that reorder a line.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Works one character at a time, so it does not matter where deltas cut an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


class Screen:
    """Answers go to stdout and all else to stderr, so that a pipe gets the answers alone."""

    def __init__(self) -> None:
        self._unfinished_line: TextIO | None = None

    def answer(self, text: str) -> None:
        self._write(sys.stdout, printable(text))

    def reasoning(self, text: str) -> None:
        self._write(sys.stderr, _dim(printable(text)))

    def note(self, text: str) -> None:
        self.end_line()
        print(_dim(printable(text)), file=sys.stderr, flush=True)

    def end_line(self) -> None:
        if self._unfinished_line:
            print(file=self._unfinished_line, flush=True)
            self._unfinished_line = None

    def _write(self, stream: TextIO, text: str) -> None:
        if stream is not self._unfinished_line:
            self.end_line()
        self._unfinished_line = stream
        print(text, end="", file=stream, flush=True)


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text

"""Guesses a sequence's next tokens from where its last few occurred before."""

import sys

_MATCH_LENGTHS = (6, 3)
_FIRST_LENGTH = 3
# On a CPU a step of this many tokens still costs less than two steps of one.
MOST_DRAFTED = 15
_LONGEST_REST = 64


class Drafter:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""  # A character for each token, so that a search is one call.
        self._length = _FIRST_LENGTH
        self._rest = 1
        self._resumes_at = 0

    def propose(self) -> list[int]:
        tokens = self._tokens
        if len(tokens) < self._resumes_at:
            return []
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        for size in _MATCH_LENGTHS:
            if (found := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                following = tokens[found + size :][: self._length]
                # A match near the end is a loop, which is likely to go round again.
                return (following * self._length)[: self._length]
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        """Drafts grow while they hold. When they fail, it rests for longer each time."""
        if accepted == drafted:
            self._length = min(2 * self._length + 1, MOST_DRAFTED)
        else:
            self._length = max(_FIRST_LENGTH, self._length // 2)
        self._rest = 1 if accepted else min(2 * self._rest, _LONGEST_REST)
        self._resumes_at = 0 if accepted else len(self._tokens) + self._rest

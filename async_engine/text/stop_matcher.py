"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopMatcher:
    """The match that ends first wins, and the longest of those, wherever the text was cut.

    A sorted list does the work of a trie here. Building a trie for the largest set of stop
    strings allowed would stall the event loop, once for every sequence.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._tail = ""  # The longest end of the text that could still grow into a stop string.
        self.match: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> int:
        """Return how many more characters are now known to lie before any match.

        Once `match` is set, the counts add up to the position where it starts.
        """
        tail, cleared = self._tail, 0
        for character in text:
            tail += character
            if may_stop and tail.endswith(self._stops):
                self.match = max(filter(tail.endswith, self._stops), key=len)
                return cleared + len(tail) - len(self.match)
            # A character leaves the tail only once, so this averages one turn per character.
            while tail and not self._starts_a_stop(tail):
                tail = tail[1:]
                cleared += 1
        self._tail = tail
        return cleared

    def _starts_a_stop(self, text: str) -> bool:
        # Whatever extends a string sorts directly after it.
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

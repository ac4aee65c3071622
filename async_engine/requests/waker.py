"""Wakes readers a few at a time, so that however many there are, the stages keep their turns."""

from collections import deque

import anyio
from anyio.lowlevel import checkpoint

from headrace.signals import Signal

# A step takes about six turns of the loop, and these readers add a third of a millisecond to each.
READERS_PER_TURN = 8


class Waker:
    """If the host falls behind, a reader finds several tokens at once, which cost it about one."""

    def __init__(self) -> None:
        self._due: deque[anyio.Event] = deque()
        self._work = Signal()
        self._has_ended = False

    def wake_soon(self, reader: anyio.Event) -> None:
        if self._has_ended:  # The other stages can outlast this one by a few turns.
            return reader.set()
        self._due.append(reader)
        self._work.send()

    async def run(self) -> None:
        try:
            while True:
                while self._due:
                    self._wake(READERS_PER_TURN)
                    await checkpoint()
                await self._work.wait()
        finally:
            self._has_ended = True
            self._wake(len(self._due))

    def _wake(self, most: int) -> None:
        for _ in range(min(most, len(self._due))):
            self._due.popleft().set()

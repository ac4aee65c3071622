"""An event that can happen again and again."""

from collections.abc import Callable

import anyio


class Signal:
    """Wakes the tasks that wait at that moment. While none does, sending costs next to nothing."""

    def __init__(self, wake: Callable[[anyio.Event], None] = lambda event: event.set()) -> None:
        self._wake = wake
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def send(self) -> None:
        if self._event:
            self._wake(self._event)
            self._event = None

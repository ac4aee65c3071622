"""An event that can happen again and again."""

import asyncio


class Signal:
    """Wakes the tasks that wait at that moment. While none does, sending costs next to nothing."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        # Bare futures: every frame waits here once, and anyio's event costs several times as much.
        self._waiters: dict[asyncio.Future[None], None] = {}

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    def send(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

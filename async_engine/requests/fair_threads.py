"""Worker threads that clients take turns on, and where short texts never wait for long ones."""

import asyncio
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from headrace.errors import EngineError

T = TypeVar("T")
_Jobs = OrderedDict[asyncio.Future[Any], Callable[[], Any]]

SIZE_LIMITS = (2**14, 2**18)
"""Work is short, middling or long, by the characters that it reads."""
_CHARACTERS_PER_VALUE = 16


def size_of(value: object) -> int:
    """Roughly, the characters in a prompt or a body. It stops counting once that is long."""
    size, unread = 0, [value]
    while unread and size < SIZE_LIMITS[-1]:
        item = unread.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list | tuple | Mapping):
            size += len(item) * _CHARACTERS_PER_VALUE
            values = item.values() if isinstance(item, Mapping) else item
            is_ids = isinstance(item, list | tuple) and item and type(item[0]) is int
            if not is_ids and size < SIZE_LIMITS[-1]:
                unread += values
    return size


class FairThreads:
    """Work cannot be interrupted, so each size has threads of its own."""

    def __init__(self, name: str, threads: tuple[int, int, int]) -> None:
        self._lanes = [_Lane(name, count) for count in threads]

    async def run(self, work: Callable[[], T], size: int, client: int, priority: int = 0) -> T:
        return await self._lanes[bisect_right(SIZE_LIMITS, size)].run(work, client, priority)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    """Not anyio's threads, which would free a cancelled call's place while the call runs on."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads, name)
        self._queued: dict[int, OrderedDict[int, _Jobs]] = {}
        """By priority and client, the next client first."""
        self._running: Counter[int] = Counter()
        self._is_closed = False

    async def run(self, work: Callable[[], T], client: int, priority: int) -> T:
        if self._is_closed:
            raise EngineError("the engine is closed")
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        clients = self._queued.setdefault(priority, OrderedDict())
        clients.setdefault(client, OrderedDict())[result] = work
        self._start_next()
        try:
            return await result
        finally:
            self._dequeue(priority, client, result)
            del result  # A failure's traceback holds this frame, and that would close a cycle.

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False)
        while self._queued:
            for jobs in self._queued.popitem()[1].values():
                for result in jobs:
                    if not result.done():
                        result.set_exception(EngineError("the engine is closed"))

    def _start_next(self) -> None:
        while self._running.total() < self._threads and (turn := self._next_turn()):
            priority, client = turn
            self._queued[priority].move_to_end(client)
            result, work = next(iter(self._queued[priority][client].items()))
            self._dequeue(priority, client, result)
            if not result.done():
                self._running[client] += 1
                running = result.get_loop().run_in_executor(self._executor, work)
                running.add_done_callback(partial(self._finish, client, result))

    def _next_turn(self) -> tuple[int, int] | None:
        """No client gets the last thread too, so that another finds one free."""
        for priority in sorted(self._queued):
            for client in self._queued[priority]:
                if self._running[client] < max(1, self._threads - 1):
                    return priority, client
        return None

    def _dequeue(self, priority: int, client: int, result: asyncio.Future[Any]) -> None:
        if jobs := self._queued.get(priority, OrderedDict()).get(client):
            jobs.pop(result, None)
            if not jobs:
                del self._queued[priority][client]
                if not self._queued[priority]:
                    del self._queued[priority]

    def _finish(self, client: int, result: asyncio.Future[T], ran: asyncio.Future[T]) -> None:
        self._running -= Counter([client])
        failure = ran.exception()
        if not result.done():
            if failure is None:
                result.set_result(ran.result())
            else:
                result.set_exception(failure)
        self._start_next()

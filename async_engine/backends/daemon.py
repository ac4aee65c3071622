"""A thread for calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Daemon:
    """Runs calls in order. Python's and anyio's own threads would keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"headrace-{name}", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        return future

    def stop(self) -> None:
        """The thread ends after the calls that were submitted and not cancelled."""
        self._calls.put(None)

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        while call := self._calls.get():
            _run(*call)
            del call  # Or it would keep its arguments alive while the thread waits.


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

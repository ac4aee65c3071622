"""An ordered queue for back ends whose work is Python calls into torch."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import anyio

from headrace.backends.device import Landed
from headrace.sampler.rows import Masks
from headrace.scheduler import Capacity
from headrace.step import Step


class Runner(Protocol):
    """Built and called on the device's one thread."""

    description: str
    capacity: Capacity

    def forward(self, step: Step) -> None: ...

    def sample(self, step: Step, masks: Masks | None) -> Callable[[], Landed]:
        """Return a function that waits for the results. Another thread calls it."""


class ThreadedDevice:
    def __init__(
        self, make_runner: Callable[[], Runner], after_close: Callable[[], None] | None = None
    ) -> None:
        self._after_close = after_close
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="headrace-device")
        self._forwards: deque[Future[None]] = deque()
        self._samples: deque[Future[Callable[[], Landed]]] = deque()
        self._waiter: anyio.CapacityLimiter | None = None
        try:
            self._runner = self._thread.submit(make_runner).result()
        except BaseException:
            self._thread.shutdown()
            raise
        self.description, self.capacity = self._runner.description, self._runner.capacity

    def enqueue_forward(self, step: Step) -> None:
        self._forwards.append(self._thread.submit(self._runner.forward, step))

    def enqueue_sample(self, step: Step, masks: Masks | None = None) -> None:
        self._samples.append(self._thread.submit(self._runner.sample, step, masks))

    async def receive(self) -> Landed:
        forward, sample = self._forwards.popleft(), self._samples.popleft()

        def wait() -> Landed:
            forward.result()
            return sample.result()()

        # Its own limiter, so that a step never queues behind the host's other worker threads.
        self._waiter = self._waiter or anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=self._waiter)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._forwards.clear()
        self._samples.clear()
        del self._runner
        if self._after_close:
            self._after_close()

import asyncio
import threading
from functools import partial

import pytest

from headrace import EngineError
from headrace.requests.fair_threads import SIZE_LIMITS, FairThreads, size_of
from tests.support.fake_device import until, until_still

pytestmark = pytest.mark.anyio


class Workshop:
    """Each job ends when the test lets it."""

    def __init__(self, threads):
        self.threads = FairThreads("test", (threads,) * 3)
        self.begun, self.tasks = [], []
        self.permits = threading.Semaphore(0)

    async def submit(self, names, client, priority=0, size=0):
        for name in names:
            running = self.threads.run(partial(self._work, name), size, client, priority)
            self.tasks.append(asyncio.create_task(running))
        await until_still()

    async def finish(self):
        self.permits.release(100)
        results = await asyncio.gather(*self.tasks, return_exceptions=True)
        self.threads.close()
        return results

    def _work(self, name):
        self.begun.append(name)
        assert self.permits.acquire(timeout=30)
        return name


async def test_clients_take_turns_within_a_priority():
    shop = Workshop(threads=1)
    await shop.submit("abcd", client=1)
    await shop.submit("AB", client=2)
    await shop.submit("z", client=3, priority=1)
    await shop.submit("!", client=4, priority=-1)
    assert "".join(await shop.finish()) == "abcdABz!"
    assert "".join(shop.begun) == "a!bAcBdz"


async def test_one_client_leaves_a_thread_for_the_next():
    shop = Workshop(threads=3)
    await shop.submit("abcd", client=1)
    await shop.submit("A", client=2)
    await until(lambda: len(shop.begun) == 3)
    assert sorted(shop.begun) == ["A", "a", "b"]
    await shop.finish()


async def test_shorter_work_does_not_wait_for_longer():
    shop = Workshop(threads=1)
    for names, size in zip(("ab", "cd", "ef"), (*reversed(SIZE_LIMITS), 0), strict=True):
        await shop.submit(names, client=1, size=size)
    await until(lambda: len(shop.begun) == 3)
    assert sorted(shop.begun) == ["a", "c", "e"]
    await shop.finish()


async def test_queued_work_never_runs_once_it_is_cancelled_or_the_threads_close():
    shop = Workshop(threads=1)
    await shop.submit("abc", client=1)
    shop.tasks[1].cancel()
    shop.threads.close()
    await shop.submit("d", client=1)
    kinds = [type(each) for each in await shop.finish()]
    assert kinds == [str, asyncio.CancelledError, EngineError, EngineError]
    assert shop.begun == ["a"]


def test_size_finds_text_at_any_depth_and_ends_on_a_cycle():
    text = "x" * SIZE_LIMITS[0]
    assert size_of([{"content": [{"text": "hi"}]}]) < 100
    assert SIZE_LIMITS[0] < size_of([{"content": [{"text": text}]}]) < SIZE_LIMITS[1]
    cycle = []
    cycle.append(cycle)
    assert size_of(cycle) >= SIZE_LIMITS[1]

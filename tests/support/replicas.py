"""Replicas in this process, with all that lies between them and their engine except Ray."""

import pickle
from concurrent.futures import Future
from contextlib import aclosing

from headrace import AsyncEngine, Tokenizer
from headrace.replicas.worker import Worker


class Loopback:
    """A channel to a replica in this process."""

    def __init__(self, model, **options):
        self.model, self.options = model, {"device": "fake:1", **options}
        self.updates = self.calls = 0
        self.is_dead = False

    async def feed(self):
        if self.is_dead:
            raise ConnectionError("no replica")
        self.engine = AsyncEngine(self.model, **self.options)
        self._worker = Worker(lambda: self.engine)
        async with aclosing(self._worker.feed()) as updates:
            async for update in updates:
                if self.is_dead:
                    raise ConnectionError("the process is gone")
                self.updates += 1
                yield update

    async def send(self, commands):
        self.calls += 1
        self._worker.obey(pickle.loads(pickle.dumps(commands)))

    def die(self):
        self.is_dead = True
        self._worker._outgoing()


def loaded_tokenizer(model):
    loaded = Future()
    loaded.set_result(Tokenizer.load(model))
    return loaded

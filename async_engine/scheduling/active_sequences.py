"""Where requests meet the pipeline: their sequences come and go here, and get their output."""

from collections.abc import Callable

import anyio

from headrace.sampler.rows import Samples
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import TokenSequence
from headrace.scheduling.step import StepOutput

Receiver = Callable[[StepOutput], None]


class ActiveSequences:
    """Whatever may let the scheduler plan a step goes through here, and wakes that stage."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._receivers: dict[int, Receiver] = {}
        self._changed = anyio.Event()

    @property
    def backlog(self) -> int:
        """Sequences that wait, less the seats that are free for them. It may be negative."""
        return len(self._scheduler.waiting) - self._scheduler.vacancies

    @property
    def has_waiting(self) -> bool:
        return bool(self._scheduler.waiting)

    def add(self, sequence: TokenSequence, receiver: Receiver) -> None:
        self._receivers[sequence.key] = receiver
        self._scheduler.add(sequence)
        self._changed.set()

    def remove(self, sequence: TokenSequence) -> None:
        """The one way out, finished or not. The receiver is not called again."""
        del self._receivers[sequence.key]
        self._scheduler.abort(sequence.key)
        self._changed.set()

    def set_paused(self, sequence: TokenSequence, paused: bool) -> None:
        if sequence.paused != paused:
            sequence.paused = paused
            self._changed.set()

    def credit(self, sequence: TokenSequence, tokens: int) -> None:
        sequence.allowance += tokens
        self._changed.set()

    def commit(self, samples: Samples) -> list[StepOutput]:
        self._changed.set()
        return self._scheduler.commit(samples)

    def deliver(self, outputs: list[StepOutput]) -> None:
        for output in outputs:
            if receiver := self._receivers.get(output.key):
                receiver(output)

    async def wait_for_change(self) -> None:
        self._changed = anyio.Event()
        await self._changed.wait()

"""Times the stages and the device, for `Stats`, for a trace and for `step_timeout`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from headrace.backends.device import Landed
from headrace.monitoring.trace import Trace
from headrace.results import StageSeconds, Stats
from headrace.scheduling.in_flight import StepsInFlight
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.step import Step

_WATCHES_PER_TIMEOUT = 8


class Monitor:
    def __init__(self, scheduler: Scheduler, steps: StepsInFlight, trace: Trace | None) -> None:
        self._scheduler = scheduler
        self._steps = steps
        self._trace = trace
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._deliveries: list[tuple[float, float]] = []
        self._opened = time.monotonic()
        self._computed_tokens = 0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """For the stages before `output`."""
        number = self._steps.planned if stage == "schedule" else self._steps.sampled
        started = time.monotonic()
        yield
        self._add(stage, number, started, time.monotonic())

    @contextmanager
    def committing(self, step: Step, landed: Landed) -> Iterator[None]:
        number, tokens = self._steps.committed, step.token_count
        started = time.monotonic()
        yield
        self._computed_tokens += tokens
        self._add("device", number, landed.started, landed.finished, tokens)
        self._add("output", number, started, time.monotonic())
        for began, ended in self._deliveries:
            together = min(ended, landed.finished) - max(began, landed.started)
            self._seconds["overlapped"] += max(0.0, together)
        self._deliveries = [each for each in self._deliveries if each[1] > landed.finished]

    @contextmanager
    def delivering(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._deliveries.append((started, time.monotonic()))
        self._add("output", self._steps.committed - 1, *self._deliveries[-1])

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=pool.total,
            held_blocks=pool.held,
            cached_blocks=pool.cached,
            free_blocks=pool.free,
            steps=self._steps.committed,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            stage_seconds=StageSeconds(**self._seconds),
            uptime_seconds=time.monotonic() - self._opened,
        )

    async def watch(self, timeout: float) -> None:
        """Raises if a step is stuck. It counts its turns, so a paused process is no alarm."""
        watched, turns = -1, 0
        while turns < _WATCHES_PER_TIMEOUT:
            await anyio.sleep(timeout / _WATCHES_PER_TIMEOUT)
            if self._steps.planned > self._steps.committed:
                turns = turns + 1 if watched == self._steps.committed else 0
                watched = self._steps.committed
        raise TimeoutError(
            f"a step has not landed within step_timeout, {timeout:g} s: "
            "the device is stuck, or too slow for that limit"
        )

    def _add(
        self, track: str, step: int, started: float, finished: float, tokens: int | None = None
    ) -> None:
        self._seconds[track] += finished - started
        if self._trace:
            self._trace.add(track, step, started, finished, tokens)

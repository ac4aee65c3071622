"""The four stages of a step: schedule, forward, deferred sample, output."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream as Inbox
from anyio.streams.memory import MemoryObjectSendStream as Outbox

from headrace.backends.device import STEPS_IN_FLIGHT, Device, Landed
from headrace.backends.host import usable_cores
from headrace.monitoring.trace import Trace
from headrace.requests.waker import Waker
from headrace.sampler.grammar import MaskMaker, masks_or_errors
from headrace.sampler.rows import Masks
from headrace.scheduling.prefill_budget import Pacer
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import TokenSequence
from headrace.scheduling.step import Chunk, Step
from headrace.stats import StageSeconds, Stats

Receiver = Callable[[Chunk], None]

_WATCHES_PER_TIMEOUT = 8


class Pipeline:
    def __init__(
        self,
        device: Device,
        *,
        overlap: bool = True,
        speculate: bool = False,
        trace: Trace | None = None,
    ) -> None:
        self.waker = Waker()
        self._device = device
        self._scheduler = Scheduler(device.capacity, speculate=speculate)
        self._pacer = Pacer()
        self._trace = trace
        self._overlap = overlap
        self._receivers: dict[int, Receiver] = {}
        self._room = anyio.Semaphore(STEPS_IN_FLIGHT if overlap else 1, fast_acquire=True)
        # Keeps the device's order at forward N, sample N, forward N+1.
        self._turn = anyio.Semaphore(1, fast_acquire=True)
        self._changed = anyio.Event()
        self._committed, self._device_fed = anyio.Event(), anyio.Event()
        self._make_masks: MaskMaker | None = None
        # Its own limiter, so that a step never queues behind the host's other worker threads.
        self._mask_thread = anyio.CapacityLimiter(1)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last_output = (0.0, 0.0)
        self._opened = time.monotonic()
        self._planned = self._sampled = self._steps = self._computed_tokens = 0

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

    @property
    def backlog(self) -> int:
        """Sequences that wait, less the seats that are free for them. It may be negative."""
        return len(self._scheduler.waiting) - self._scheduler.vacancies

    @property
    def has_waiting(self) -> bool:
        return bool(self._scheduler.waiting)

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=pool.total,
            held_blocks=pool.held,
            cached_blocks=pool.cached,
            free_blocks=pool.free,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            stage_seconds=StageSeconds(**self._seconds),
            uptime_seconds=time.monotonic() - self._opened,
        )

    async def run(self, step_timeout: float = math.inf) -> None:
        """Run until cancelled, or until a stage raises or a step is stuck."""
        to_forward, planned = anyio.create_memory_object_stream[Step](STEPS_IN_FLIGHT)
        to_sample, unsampled = anyio.create_memory_object_stream[Step](STEPS_IN_FLIGHT)
        to_output, sampled = anyio.create_memory_object_stream[Step](STEPS_IN_FLIGHT)
        with to_forward, planned, to_sample, unsampled, to_output, sampled:
            try:
                async with anyio.create_task_group() as stages:
                    stages.start_soon(self._schedule, to_forward)
                    stages.start_soon(self._forward, planned, to_sample)
                    stages.start_soon(self._sample, unsampled, to_output)
                    stages.start_soon(self._output, sampled)
                    stages.start_soon(self._watch, step_timeout)
                    stages.start_soon(self.waker.run)
            finally:
                self._make_masks = None  # Ends its threads.

    async def _schedule(self, outbox: Outbox[Step]) -> None:
        while True:
            await self._room.acquire()  # Given back when a step is committed.
            while True:
                with self._timing("schedule", self._planned):
                    step = self._scheduler.plan(self._pacer.prefill_tokens)
                if step:
                    break
                if self._planned == self._sampled:
                    self._device_fed.set()
                self._changed = anyio.Event()
                await self._changed.wait()
            self._planned += 1
            outbox.send_nowait(step)  # No queue can hold more steps than are in flight.

    async def _forward(self, inbox: Inbox[Step], outbox: Outbox[Step]) -> None:
        async for step in inbox:
            await self._turn.acquire()
            with self._timing("forward", self._sampled):
                self._device.enqueue_forward(step)
            outbox.send_nowait(step)

    async def _sample(self, inbox: Inbox[Step], outbox: Outbox[Step]) -> None:
        async for step in inbox:
            masks = await self._masks_for(step) if step.constraints else None
            with self._timing("sample", self._sampled):
                self._device.enqueue_sample(step, masks)
            self._sampled += 1
            self._device_fed.set()
            self._turn.release()
            outbox.send_nowait(step)

    async def _masks_for(self, step: Step) -> Masks:
        """They follow from the previous step's tokens, and are made while this forward runs."""
        if self._steps < self._sampled:
            self._committed, self._device_fed = anyio.Event(), anyio.Event()
            await self._committed.wait()
        # A quarter of the cores, since the device and the loop need the rest.
        self._make_masks = self._make_masks or MaskMaker(max(1, min(8, usable_cores() // 4)))
        with self._timing("sample", self._sampled):
            return await anyio.to_thread.run_sync(
                masks_or_errors,
                self._make_masks,
                step.constraints,
                abandon_on_cancel=True,
                limiter=self._mask_thread,
            )

    async def _output(self, inbox: Inbox[Step]) -> None:
        async for step in inbox:
            landed = await self._device.receive()
            with self._timing("output", self._steps):
                chunks = self._scheduler.commit(landed.samples)
                self._count(step, landed)
            self._committed.set()
            self._room.release()
            self._changed.set()
            # Feeding the device comes before making text. A mask or a draft waits for this commit.
            if self._overlap and self._planned == self._steps:
                self._device_fed = anyio.Event()
            await self._device_fed.wait()
            started = time.monotonic()
            with self._timing("output", self._steps - 1):
                for chunk in chunks:
                    if receiver := self._receivers.get(chunk.key):
                        receiver(chunk)
            self._last_output = (started, time.monotonic())

    async def _watch(self, timeout: float) -> None:
        """Counts its own turns and not the clock: a blocked loop or paused process is no alarm."""
        watched, turns = -1, 0
        while turns < _WATCHES_PER_TIMEOUT:
            await anyio.sleep(timeout / _WATCHES_PER_TIMEOUT)
            if self._planned > self._steps:
                turns = turns + 1 if watched == self._steps else 0
                watched = self._steps
        raise TimeoutError(
            f"a step has not landed within step_timeout, {timeout:g} s: "
            "the device is stuck, or too slow for that limit"
        )

    def _count(self, step: Step, landed: Landed) -> None:
        if self._trace:
            self._trace.add(
                "device", self._steps, landed.started, landed.finished, step.token_count
            )
        self._steps += 1
        self._computed_tokens += step.token_count
        self._pacer.observe(step, landed.finished - landed.started)
        self._seconds["device"] += landed.finished - landed.started
        started, finished = self._last_output
        together = min(finished, landed.finished) - max(started, landed.started)
        self._seconds["overlapped"] += max(0.0, together)

    @contextmanager
    def _timing(self, stage: str, step: int) -> Iterator[None]:
        started = time.monotonic()
        yield
        finished = time.monotonic()
        self._seconds[stage] += finished - started
        if self._trace:
            self._trace.add(stage, step, started, finished)

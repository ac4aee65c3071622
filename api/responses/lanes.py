"""The responses of one socket: in turn within a lane, side by side across lanes."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from headrace.api import limits
from headrace.api.errors import ApiError, report
from headrace.api.responses.events import Send
from headrace.api.wire import Json

Lane = str | None
"""A `stream_id`. None is the default lane."""

REMEMBERED_ENDINGS = 1024
"""A cancel or a credit can cross its response's last event on the way, and that is no error."""


class Job(NamedTuple):
    """A response to make, or one to resume."""

    response_id: str
    run: Callable[[Send], Awaitable[object]]
    cancel: Callable[[], None]
    request_bytes: int


class Lanes:
    """A lane has a queue and a task only while it has work. Its first job is the running one."""

    def __init__(self, tasks: TaskGroup, sender: Callable[[Lane], Send]) -> None:
        self._tasks = tasks
        self._sender = sender
        self._queues: dict[Lane, deque[Job]] = {}
        self._ended: deque[tuple[str, Lane]] = deque(maxlen=REMEMBERED_ENDINGS)
        self._lane_emptied = anyio.Event()

    def submit(self, lane: Lane, job: Job) -> None:
        self._check_room(job.request_bytes)
        if lane not in self._queues:
            self._queues[lane] = deque()
            self._tasks.start_soon(self._run_lane, lane)
        self._queues[lane].append(job)

    def cancel_lane(self, lane: Lane) -> None:
        for job in self._queues.get(lane, ()):
            job.cancel()

    def cancel_all(self) -> None:
        for job in self._jobs():
            job.cancel()

    def knows(self, response_id: str) -> bool:
        return response_id in self._lanes_by_id()

    async def send_beside(self, response_id: str, event: Json) -> None:
        """On that response's lane, or else on the default one."""
        await self._sender(self._lanes_by_id().get(response_id))(event)

    async def wait_idle(self) -> None:
        while self._queues:
            await self._lane_emptied.wait()

    async def send_error(self, lane: Lane, failure: Exception) -> None:
        error = report(failure)
        event: Json = {"type": "error", "status": error.status, "error": error.to_json()}
        await self._sender(lane)(event)

    async def _run_lane(self, lane: Lane) -> None:
        queue, send = self._queues[lane], self._sender(lane)
        while queue:
            try:
                await queue[0].run(send)
            except Exception as refusal:
                # Refused in its turn, so a client cannot take it for the end of an earlier one.
                await self.send_error(lane, refusal)
            self._ended.append((queue.popleft().response_id, lane))
        del self._queues[lane]
        self._lane_emptied.set()
        self._lane_emptied = anyio.Event()

    def _lanes_by_id(self) -> dict[str, Lane]:
        queued = {job.response_id: lane for lane, queue in self._queues.items() for job in queue}
        return dict(self._ended) | queued

    def _jobs(self) -> list[Job]:
        return [job for queue in self._queues.values() for job in queue]

    def _check_room(self, request_bytes: int) -> None:
        jobs = self._jobs()
        held_bytes = request_bytes + sum(job.request_bytes for job in jobs)
        if len(jobs) >= limits.MAX_SOCKET_RESPONSES or held_bytes > limits.MAX_SOCKET_BYTES:
            message = (
                f"a socket holds at most {limits.MAX_SOCKET_RESPONSES} unfinished responses and "
                f"{limits.MAX_SOCKET_BYTES >> 20} MiB of their requests: retry when one has ended"
            )
            raise ApiError(429, message, code="server_is_overloaded")

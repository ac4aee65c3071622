"""The responses of one socket: in turn within a lane, side by side across lanes."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from headrace.api import limits
from headrace.api.errors import ApiError, report
from headrace.api.responses.run import ResponseRun
from headrace.api.wire import Json

Lane = str | None
"""A `stream_id`. None is the default lane."""

REMEMBERED_ENDINGS = 1024
"""A cancel can cross its response's last event on the way, and that is no error."""


class _Turn(NamedTuple):
    response: ResponseRun
    request_bytes: int


class Lanes:
    """A lane has a queue and a task only while it has work. Its first turn is the running one."""

    def __init__(self, tasks: TaskGroup, send: Callable[[Json], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._send = send
        self._queues: dict[Lane, deque[_Turn]] = {}
        self._ended_ids: deque[str] = deque(maxlen=REMEMBERED_ENDINGS)
        self._lane_emptied = anyio.Event()

    def submit(self, lane: Lane, response: ResponseRun, request_bytes: int) -> None:
        self._check_room(request_bytes)
        if lane not in self._queues:
            self._queues[lane] = deque()
            self._tasks.start_soon(self._run_lane, lane)
        self._queues[lane].append(_Turn(response, request_bytes))

    def cancel(self, response_id: str) -> None:
        for turn in self._turns():
            if turn.response.id == response_id:
                turn.response.cancel()
                return
        if response_id not in self._ended_ids:
            message = "response_id names no response of this socket"
            raise ApiError(404, message, param="response_id", code="response_not_found")

    def cancel_lane(self, lane: Lane) -> None:
        for turn in self._queues.get(lane, ()):
            turn.response.cancel()

    async def wait_idle(self) -> None:
        while self._queues:
            await self._lane_emptied.wait()

    async def send_error(self, lane: Lane, failure: Exception) -> None:
        error = report(failure)
        await self._send_on(
            lane, {"type": "error", "status": error.status, "error": error.to_json()}
        )

    async def _run_lane(self, lane: Lane) -> None:
        queue = self._queues[lane]
        while queue:
            try:
                await queue[0].response.run(partial(self._send_on, lane))
            except Exception as refusal:
                # Refused in its turn, so a client cannot take it for the end of an earlier one.
                await self.send_error(lane, refusal)
            self._ended_ids.append(queue.popleft().response.id)
        del self._queues[lane]
        self._lane_emptied.set()
        self._lane_emptied = anyio.Event()

    async def _send_on(self, lane: Lane, event: Json) -> None:
        await self._send(event if lane is None else {**event, "stream_id": lane})

    def _turns(self) -> list[_Turn]:
        return [turn for queue in self._queues.values() for turn in queue]

    def _check_room(self, request_bytes: int) -> None:
        turns = self._turns()
        held_bytes = request_bytes + sum(turn.request_bytes for turn in turns)
        if len(turns) >= limits.MAX_SOCKET_RESPONSES or held_bytes > limits.MAX_SOCKET_BYTES:
            message = (
                f"a socket holds at most {limits.MAX_SOCKET_RESPONSES} unfinished responses and "
                f"{limits.MAX_SOCKET_BYTES >> 20} MiB of their requests: retry when one has ended"
            )
            raise ApiError(429, message, code="server_is_overloaded")

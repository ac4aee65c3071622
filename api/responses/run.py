"""One response, from its request body to its last event, over any transport."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from headrace.api.errors import report, under_wire_names
from headrace.api.responses.events import ResponseEvents
from headrace.api.responses.request import parse_response_request
from headrace.api.served_model import ServedModel
from headrace.api.wire import Json, new_id

if TYPE_CHECKING:
    from headrace.stream import Stream

Send = Callable[[Json], Awaitable[None]]


class ResponseRun:
    def __init__(self, served: ServedModel, body: Json) -> None:
        self.id = new_id("resp_")
        self._served = served
        self._body = body
        self._cancelled = False
        self._stream: Stream | None = None

    def cancel(self) -> None:
        """End the response as incomplete, whether or not it has begun."""
        self._cancelled = True
        if self._stream is not None:
            self._stream.abort()

    async def run(self, send: Send) -> None:
        """Either raise before the first event, or send every event up to a terminal one."""
        request = parse_response_request(self._served.request_defaults | self._body)
        self._served.check_name(request.model)
        events = ResponseEvents(self.id, self._served.name, request)
        with under_wire_names(request.wire_names):
            async with self._served.stream(self.id, request.prompt, request.params) as stream:
                self._stream = stream
                if self._cancelled:
                    stream.abort()
                await _relay(stream, events, send)


async def _relay(stream: "Stream", events: ResponseEvents, send: Send) -> None:
    async def send_all(batch: Iterable[Json]) -> None:
        for event in batch:
            await send(event)

    await send_all(events.start())
    try:
        async for delta in stream:
            await send_all(events.add(delta))
    except Exception as failure:
        await send_all(events.fail(str(report(failure)), stream.usage))
    else:
        await send_all(events.finish(stream.usage))

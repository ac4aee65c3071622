"""The websocket at `/v1/responses`: client events in, server events out."""

import re
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from headrace.api import limits
from headrace.api.errors import ApiError
from headrace.api.responses.lanes import Lane, Lanes
from headrace.api.responses.run import ResponseRun
from headrace.api.served_model import ServedModel
from headrace.api.wire import Json, convert, encode, parse_body

_STREAM_ID = re.compile(r"[A-Za-z0-9_.-]{1,256}")


class _Envelope(msgspec.Struct):
    type: Literal["response.create", "response.cancel"]
    response_id: str | None = None


async def serve_websocket(
    served: ServedModel, stopping: anyio.Event, request: web.Request
) -> web.WebSocketResponse:
    # Compressing a frame costs more than making it.
    socket = web.WebSocketResponse(max_msg_size=limits.MAX_BODY_BYTES, compress=False)
    await socket.prepare(request)
    async with anyio.create_task_group() as tasks:
        lanes = Lanes(tasks, partial(_send, socket))
        tasks.start_soon(_close_when_stopping, socket, lanes, stopping)
        async for message in socket:
            if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                await _handle_event(served, lanes, message.data)
        tasks.cancel_scope.cancel()
    return socket


async def _handle_event(served: ServedModel, lanes: Lanes, data: str | bytes) -> None:
    lane = None
    try:
        body = parse_body(data)
        lane = _lane_of(body)
        # Only the envelope: the rest of a request is checked when its turn comes.
        envelope = {name: body[name] for name in _Envelope.__struct_fields__ if name in body}
        match convert(envelope, _Envelope):
            case _Envelope(type="response.create"):
                lanes.submit(lane, ResponseRun(served, body), len(data))
            case _Envelope(type="response.cancel", response_id=str(response_id)):
                lanes.cancel(response_id)
            case _Envelope(type="response.cancel"):
                lanes.cancel_lane(lane)
    except Exception as refusal:
        await lanes.send_error(lane, refusal)


def _lane_of(body: Json) -> Lane:
    lane = body.get("stream_id")
    if lane is None or (isinstance(lane, str) and _STREAM_ID.fullmatch(lane)):
        return lane
    message = "stream_id must be 1 to 256 characters from A-Z a-z 0-9 _ . -"
    raise ApiError(400, message, param="stream_id", code="invalid_stream_id")


async def _send(socket: web.WebSocketResponse, event: Json) -> None:
    """Waits while the client is behind, which pauses the response that is sending."""
    # The receiving loop sees the disconnect too, and ends every lane.
    with suppress(ConnectionError):
        await socket.send_frame(encode(event), WSMsgType.TEXT)


async def _close_when_stopping(
    socket: web.WebSocketResponse, lanes: Lanes, stopping: anyio.Event
) -> None:
    await stopping.wait()
    # The engine has closed by now, so each lane is sending its last events.
    await lanes.wait_idle()
    await socket.close(code=WSCloseCode.GOING_AWAY, message=b"the server is stopping")

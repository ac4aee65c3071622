"""The websocket at `/v1/responses`: its life, and the frames that leave it."""

from contextlib import suppress
from functools import partial

import anyio
from aiohttp import WSCloseCode, WSMsgType, web
from anyio.lowlevel import checkpoint

from headrace.api.access import socket_protocols
from headrace.api.responses.client_events import ClientEvents
from headrace.api.responses.events import Send
from headrace.api.responses.lanes import Lane, Lanes
from headrace.api.responses.service import Service
from headrace.api.responses.store import Scope
from headrace.api.tasks import start_task
from headrace.api.wire import Json, encode

_MESSAGES_PER_TURN = 64
"""Receiving does not yield while messages are buffered, and other streams must not be held up."""


async def serve_websocket(service: Service, request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(
        max_msg_size=service.limits.max_body_bytes,
        protocols=socket_protocols(request),
        compress=False,  # Compressing a frame costs more than making it.
    )
    with service.place_for_socket():
        await socket.prepare(request)
        await _converse(service, socket)
    return socket


async def _converse(service: Service, socket: web.WebSocketResponse) -> None:
    received = 0
    scope = Scope()
    try:
        async with anyio.create_task_group() as tasks:
            lanes = Lanes(tasks, partial(_sender, socket), service.limits)
            client_events = ClientEvents(service, scope, lanes)
            start_task(tasks, _close_when_stopping, socket, lanes, service.stopping)
            start_task(tasks, _keep_alive, socket, service.settings.ping_seconds)
            async for message in socket:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await client_events.handle(message.data)
                elif message.type is WSMsgType.ERROR:
                    message.data.__traceback__ = None  # It ties what was read into a cycle.
                received += 1
                if received % _MESSAGES_PER_TURN == 0:
                    await checkpoint()
            tasks.cancel_scope.cancel()
    finally:
        service.store.leave(scope)


def _sender(socket: web.WebSocketResponse, lane: Lane) -> Send:
    async def send(event: Json) -> None:
        """Waits while the client is behind, which pauses the response that is sending."""
        if lane is not None:
            event["stream_id"] = lane
        try:  # noqa: SIM105 (this runs for every token, and `suppress` is not free)
            await socket.send_frame(encode(event), WSMsgType.TEXT)
        except ConnectionError:
            pass  # The receiving loop sees the disconnect too, and ends every lane.

    return send


async def _keep_alive(socket: web.WebSocketResponse, seconds: float) -> None:
    """No pong is awaited, as a busy client sends none. TCP gives up on a peer that is gone."""
    with suppress(ConnectionError):
        while True:
            await anyio.sleep(seconds)
            await socket.ping()


async def _close_when_stopping(
    socket: web.WebSocketResponse, lanes: Lanes, stopping: anyio.Event
) -> None:
    await stopping.wait()
    # The engine has closed by now, so each lane is sending its last events.
    await lanes.wait_idle()
    await socket.close(code=WSCloseCode.GOING_AWAY, message=b"the server is stopping")

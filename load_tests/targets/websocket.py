"""The Responses API in WebSocket mode, with a socket for each stream."""

import time
from typing import Any

import aiohttp
import anyio
import msgspec

from headrace.load_tests.exchange import Exchange
from headrace.load_tests.targets.target import RequestFailed
from headrace.load_tests.targets.wire import ReportedUsage, error_message

Socket = aiohttp.ClientWebSocketResponse


class _Response(msgspec.Struct, gc=False):
    id: str | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str
    delta: str | None = None
    token_ids: list[int] | None = None
    response: _Response | None = None


_decode = msgspec.json.Decoder(_Event).decode


class WebsocketTarget:
    def __init__(self, http: aiohttp.ClientSession, base_url: str, model: str) -> None:
        self._http = http
        self._url = f"{base_url}/responses"
        self._model = model
        # By the last response on each, since a server may know a response on its own socket alone.
        self._idle: dict[str | None, Socket] = {}

    async def __call__(self, exchange: Exchange) -> None:
        parent = exchange.earlier[-1].response_id if exchange.earlier else None
        socket = self._idle.pop(parent, None) if parent else None
        if socket is None:
            socket = self._idle.popitem()[1] if self._idle else await self.connect()
        try:
            await self.create(socket, exchange)
            await read_response(socket, exchange)
        except BaseException:
            await _drop(socket)  # Its next event could be this response's.
            raise
        self._idle[exchange.response_id] = socket

    async def connect(self) -> Socket:
        return await self._http.ws_connect(self._url, max_msg_size=32 * 2**20)

    async def create(self, socket: Socket, exchange: Exchange) -> None:
        turn = exchange.turn
        event = {
            "type": "response.create",
            "model": self._model,
            # Token ids go in headrace's own field.
            "input" if isinstance(turn.prompt, str) else "prompt": turn.messages or turn.prompt,
            "max_output_tokens": turn.max_tokens,
            **turn.fields,
        }
        if exchange.earlier:
            event["previous_response_id"] = exchange.earlier[-1].response_id
        await socket.send_json(event)

    async def close(self) -> None:
        while self._idle:
            await _drop(self._idle.popitem()[1])


async def read_response(socket: Socket, exchange: Exchange) -> None:
    while True:
        message = await socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise RequestFailed(f"the socket closed with code {socket.close_code}")
        event = _decode(message.data)
        if event.delta is not None:
            text = event.delta if event.type == "response.output_text.delta" else ""
            exchange.add_frame(time.monotonic(), text, len(event.token_ids or ()))
        elif event.type == "error":
            raise RequestFailed(error_message(message.data.encode()))
        elif response := event.response:
            exchange.response_id = response.id
            if event.type == "response.failed":
                raise RequestFailed(error_message(response.error))
            if event.type in ("response.completed", "response.incomplete"):
                if response.usage:
                    response.usage.record(exchange)
                return


async def _drop(socket: Socket) -> None:
    # A stalled server never answers the close, and aiohttp hangs up when it is cancelled.
    with anyio.move_on_after(0.05, shield=True):
        await socket.close()

"""A bare TCP client, for what no HTTP library will do: stop reading, or stop mid-frame."""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

_UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
_TEXT, _CLOSE = 1, 8

PADDING = {"padding": "x" * 2**18}
"""As `metadata`, which a response's first two events repeat, it fills all buffers on the way."""


class RawClient:
    def __init__(self, connection: socket.socket, host: str) -> None:
        self._connection = connection
        self._host = host

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._connection, data)

    async def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            piece = await asyncio.get_running_loop().sock_recv(self._connection, count - len(data))
            if not piece:
                raise ConnectionResetError("the server closed the connection")
            data += piece
        return bytes(data)

    def post(self, path: str, body: object) -> bytes:
        data = json.dumps(body).encode()
        return self._head(f"POST {path}", f"Content-Length: {len(data)}\r\n") + data

    async def upgrade(self) -> None:
        await self.send(self._head("GET /v1/responses", _UPGRADE))
        reply = b""
        while not reply.endswith(b"\r\n\r\n"):
            reply += await self.read(1)
        if not reply.startswith(b"HTTP/1.1 101"):
            raise ConnectionRefusedError(reply.decode())

    async def receive_text(self) -> bytes:
        while True:
            first, length = await self.read(2)
            if length >= 126:
                length = int.from_bytes(await self.read(2 if length == 126 else 8))
            payload = await self.read(length)
            if first & 15 == _TEXT:
                return payload
            if first & 15 == _CLOSE:
                raise ConnectionResetError(f"the server closed the socket: {payload!r}")

    def reset_on_close(self) -> None:
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _head(self, line: str, headers: str) -> bytes:
        return f"{line} HTTP/1.1\r\nHost: {self._host}\r\n{headers}\r\n".encode()


@asynccontextmanager
async def raw_client(url: str) -> AsyncIterator[RawClient]:
    address = urlsplit(url)
    with socket.socket() as connection:
        # Loopback would buffer megabytes. The server's send buffer follows the segment size.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address.hostname, address.port))
        yield RawClient(connection, address.netloc)


def frame(event: object) -> bytes:
    """A text frame whose mask is all zeros."""
    data = json.dumps(event).encode()
    if len(data) < 126:
        length = struct.pack("!B", 0x80 | len(data))
    elif len(data) < 2**16:
        length = struct.pack("!BH", 0x80 | 126, len(data))
    else:
        length = struct.pack("!BQ", 0x80 | 127, len(data))
    return bytes([0x80 | _TEXT]) + length + bytes(4) + data

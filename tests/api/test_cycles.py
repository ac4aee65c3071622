"""A connection leaves nothing to the garbage collector, so full collections can be very rare."""

import asyncio
import gc
import json
import socket
import struct
from collections import Counter
from urllib.parse import urlsplit

import anyio
import pytest

from headrace import AsyncEngine
from tests.support.fake_device import FakeDevice, until_idle
from tests.support.server import serving

pytestmark = pytest.mark.anyio

UPGRADE = (
    b"GET /v1/responses HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
    b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def create(**fields):
    payload = json.dumps({"type": "response.create", "input": "hi", **fields}).encode()
    return bytes([0x81, 0x80 | len(payload), 0, 0, 0, 0]) + payload


def post(body, length=None):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % (length or len(body)) + body


# What the client sends, each time with what it then waits for.
VISITS = {
    "a health check": [(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"200")],
    "a whole completion": [(post(b'{"prompt": "hi", "max_tokens": 2}'), b"usage")],
    "a refused completion": [(post(b'{"prompt": "hi", "top_p": 7}'), b"top_p")],
    "a completion that is left": [(post(b'{"prompt": "hi", "stream": true}'), b"data:")],
    "half a body": [(post(b'{"prompt"', 100), b"")],
    "a whole response": [(UPGRADE, b"101"), (create(max_output_tokens=2), b"response.incomplete")],
    "a refused response": [(UPGRADE, b"101"), (create(top_p=7), b"top_p")],
    "a response that is left": [(UPGRADE, b"101"), (create(window=2), b"delta")],
    "a closing frame": [(UPGRADE, b"101"), (b"\x88\x80\0\0\0\0", b"\x88")],
    "a broken frame": [(UPGRADE, b"101"), (b"\xf3\x80\0\0\0\0", b"\x88")],
}


async def visit(port, exchanges, resets):
    """With a bare socket, since a client library would leave cycles of its own."""
    loop = asyncio.get_running_loop()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.setblocking(False)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        for message, awaited in exchanges:
            await loop.sock_sendall(client, message)
            received = b""
            while awaited not in received:
                more = await loop.sock_recv(client, 1 << 16)
                assert more, "the server hung up"
                received += more
        await anyio.wait_all_tasks_blocked()
    await anyio.sleep(0.01)
    await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("resets", [False, True], ids=["closed", "reset"])
@pytest.mark.parametrize("exchanges", VISITS.values(), ids=VISITS)
async def test_a_connection_leaves_no_cycle(tiny_llama, monkeypatch, exchanges, resets):
    FakeDevice(step_seconds=0.001).install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine, serving(engine) as url:
        await visit(urlsplit(url).port, exchanges, resets)  # The first use fills caches.
        await until_idle(engine)
        gc.freeze()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            await visit(urlsplit(url).port, exchanges, resets)
            await until_idle(engine)
            gc.collect()
            garbage = Counter(type(each).__name__ for each in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.unfreeze()
    assert not garbage

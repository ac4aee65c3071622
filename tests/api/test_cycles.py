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
from tests.support.fake_device import FAIL, FakeDevice, until_idle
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


def post(body, length=None, path=b"completions"):
    head = b"POST /v1/%b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % (path, length or len(body)) + body


def chat(**fields):
    body = {"messages": [{"role": "user", "content": "hi"}], **fields}
    return post(json.dumps(body).encode(), path=b"chat/completions")


# What the client sends, each time with what it then waits for.
VISITS = {
    "a health check": [(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"200")],
    "a whole completion": [(post(b'{"prompt": "hi", "max_tokens": 2}'), b"usage")],
    "a refused completion": [(post(b'{"prompt": "hi", "top_p": 7}'), b"top_p")],
    "a completion that is left": [(post(b'{"prompt": "hi", "stream": true}'), b"data:")],
    "a whole chat": [(chat(max_tokens=2), b"usage")],
    "a chat that is left at once": [(chat(), b"")],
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


def census():
    # A collection also stops tracking tuples and dicts that hold no containers.
    kinds = (type(each) for each in gc.get_objects())
    return Counter(kind.__name__ for kind in kinds if kind not in (tuple, dict))


async def garbage_of(engine, exchanges, resets=False):
    """By counting, since `gc.garbage` never gets a cycle that runs through a generator."""
    async with serving(engine) as url:
        await visit(urlsplit(url).port, exchanges, resets)  # The first use fills caches.
        await until_idle(engine)
        gc.freeze()
        gc.disable()
        try:
            await visit(urlsplit(url).port, exchanges, resets)
            await until_idle(engine)
            before = census()
            found = gc.collect()
            return before - census() or found
        finally:
            gc.enable()
            gc.unfreeze()


@pytest.mark.parametrize("resets", [False, True], ids=["closed", "reset"])
@pytest.mark.parametrize("exchanges", VISITS.values(), ids=VISITS)
async def test_a_connection_leaves_no_cycle(tiny_llama, monkeypatch, exchanges, resets):
    FakeDevice(step_seconds=0.001).install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine:
        assert not await garbage_of(engine, exchanges, resets)


async def test_a_chat_that_fails_leaves_no_cycle(tiny_llama, monkeypatch):
    FakeDevice({(): (FAIL,) * 100}).install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine:
        assert not await garbage_of(engine, [(chat(), b"generation_failed")])

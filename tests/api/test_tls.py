"""The files that TLS needs, and that all which holds for a connection holds under TLS too."""

import asyncio
import json
import socket
import ssl
import struct
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import aiohttp
import anyio
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from structlog.testing import capture_logs

from headrace import AsyncEngine, SamplingParams
from headrace.api.connections import Connection, Connections
from headrace.api.limits import Limits
from headrace.api.terminal.screen import Screen
from headrace.api.terminal.session import ChatError, ChatSession
from headrace.api.tls import TlsFileError, load_context
from tests.support.fake_device import until, until_idle
from tests.support.server import LAST_EVENTS, serving, sse_chunks
from tests.support.tls import Certificate

pytestmark = pytest.mark.anyio

GREEDY = {"prompt": [1], "ignore_eos": True, "return_token_ids": True, "temperature": 0}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def folder(certificate):
    """With all that an operator might give by mistake."""
    folder, pem, key = certificate.file.parent, certificate.file.read_bytes(), certificate.key_file
    for name, kind in (("other.pem", trustme.KeyType.ECDSA), ("rsa.pem", trustme.KeyType.RSA)):
        trustme.CA(key_type=kind).private_key_pem.write_to_path(folder / name)
    encrypted = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    (folder / "locked.pem").write_bytes(encrypted)
    (folder / "cut.pem").write_bytes(pem[:200])
    (folder / "both.pem").write_bytes(key.read_bytes() + pem)
    return folder


@pytest.fixture(scope="module")
async def engine(tiny_llama):
    async with AsyncEngine(tiny_llama) as engine:
        yield engine


def with_small_buffer(_):
    """Or the kernel would go on reading for a client that has stopped."""
    plain = socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return plain


@asynccontextmanager
async def secured(engine, certificate, **limits):
    connector = aiohttp.TCPConnector(
        ssl=certificate.client_context, socket_factory=with_small_buffer
    )
    async with (
        certificate.serving(engine, Limits(**limits)) as (url, connections),
        aiohttp.ClientSession(url, connector=connector) as http,
    ):
        yield http, ("127.0.0.1", urlsplit(url).port), connections


async def greedy(engine, count):
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=count)
    return (await engine.generate([1], params)).token_ids


def token_ids(pieces):
    return [token for piece in pieces for token in piece.get("token_ids") or []]


@pytest.mark.parametrize(
    ("file", "key_file", "complaint"),
    [
        ("gone.pem", "key.pem", "cannot read gone.pem: No such file.*--ssl-certfile"),
        ("cert.pem", "gone.pem", "cannot read gone.pem: No such file.*--ssl-keyfile"),
        ("key.pem", "cert.pem", "key.pem holds no certificate"),
        ("cert.pem", None, "cert.pem holds no private key.*--ssl-keyfile"),
        (None, "key.pem", "needs .*--ssl-certfile"),
        ("cert.pem", "other.pem", "other.pem does not belong to .* cert.pem"),
        ("cert.pem", "rsa.pem", "rsa.pem does not belong to .* cert.pem"),
        ("cert.pem", "locked.pem", "locked.pem is encrypted"),
        ("cut.pem", "key.pem", "cannot use cut.pem .* damaged"),
        ("cert.pem", "-----BEGIN PRIVATE KEY-----\nsecret", "^--ssl-keyfile takes a path[^\n]*$"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(folder, monkeypatch, file, key_file, complaint):
    monkeypatch.chdir(folder)
    with pytest.raises(TlsFileError, match=complaint):
        load_context(file, key_file)


def test_one_file_may_hold_both(folder):
    assert load_context(str(folder / "both.pem"), None).minimum_version >= ssl.TLSVersion.TLSv1_2


async def test_events_and_large_messages_pass_both_ways(engine, certificate):
    large = GREEDY | {"padding": "a" * 2**20}
    async with secured(engine, certificate) as (http, _, _):
        reply = await http.post("/v1/completions", json=large | {"stream": True, "max_tokens": 9})
        chunks = [chunk["choices"][0] for chunk in sse_chunks(await reply.read())]
        whole = await http.post("/v1/completions", json=GREEDY | {"max_tokens": 9})
        spelled = await http.post("/detokenize", json={"tokens": [70] * 200_000})
        assert (await spelled.json())["prompt"] == engine.tokenizer.decode([70] * 200_000)
        async with http.ws_connect("/v1/responses") as ws:
            await ws.send_json(large | {"type": "response.create", "max_output_tokens": 9})
            events = [await ws.receive_json()]
            while events[-1]["type"] not in LAST_EVENTS:
                events.append(await ws.receive_json())

        assert (reply.url.scheme, ws.close_code) == ("https", 1000)
        for pieces in (chunks, events, (await whole.json())["choices"]):
            assert token_ids(pieces) == await greedy(engine, 9)


async def test_a_connection_counts_before_its_handshake(engine, certificate):
    async with secured(engine, certificate, max_connections=1) as (http, address, connections):
        with socket.create_connection(address):
            await until(lambda: connections.open)
            async with http.get("/health") as refusal:
                assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
                assert (await refusal.json())["error"]["code"] == "server_is_overloaded"
        await until(lambda: not connections.open)
        assert (await http.get("/health")).status == 200


async def test_a_handshake_that_never_comes_is_not_waited_for(engine, certificate):
    async with secured(engine, certificate, idle_seconds=0.05) as (_, address, _):
        reader, writer = await asyncio.open_connection(*address)
        assert await reader.read() == b""
        writer.close()


@pytest.mark.parametrize("resets", [False, True])
async def test_a_client_that_leaves_during_the_handshake_frees_its_place(
    engine, certificate, resets
):
    async with secured(engine, certificate) as (_, address, connections):
        with capture_logs() as logged:
            with socket.create_connection(address) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                await until(lambda: connections.open)
                await anyio.wait_all_tasks_blocked()
            await until(lambda: not connections.open)

    assert not logged, "a load balancer checks a port like this"


async def test_a_hasty_request_is_answered_and_no_goodbye_is_waited_for(engine, certificate):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = certificate.client_context.wrap_bio(incoming, outgoing, server_hostname="localhost")

    async def when_ready(call):
        while True:
            try:
                return call()
            except ssl.SSLWantReadError:
                writer.write(outgoing.read())
                incoming.write(await reader.read(2**16))

    async with secured(engine, certificate) as (_, address, connections):
        reader, writer = await asyncio.open_connection(*address)
        await when_ready(client.do_handshake)
        # It leaves in one packet with the end of the handshake.
        client.write(b"GET /live HTTP/1.0\r\n\r\n")
        assert (await when_ready(client.read)).startswith(b"HTTP/1.0 200")
        [connection] = connections.open
        await until(connection.transport.is_closing)
        connection.look()
        await until(lambda: not connections.open)
        writer.close()


async def test_a_last_reply_waits_for_a_slow_reader(engine, certificate, monkeypatch):
    monkeypatch.setattr(asyncio.constants, "SSL_SHUTDOWN_TIMEOUT", 1e-9)
    body = json.dumps({"tokens": [70] * 50_000}).encode()
    async with secured(engine, certificate) as (_, address, connections):
        plain = with_small_buffer(None)
        plain.connect(address)
        reader, writer = await asyncio.open_connection(
            sock=plain, ssl=certificate.client_context, server_hostname="localhost"
        )
        [connection] = connections.open
        connection.wire.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        writer.transport.pause_reading()
        writer.transport.set_read_buffer_limits(1)
        writer.write(b"POST /detokenize HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        await until(lambda: connection.transport.is_closing())
        connection.look()
        await anyio.wait_all_tasks_blocked()
        assert connections.have_unsent_bytes
        writer.transport.set_read_buffer_limits()
        writer.transport.resume_reading()
        _, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()

    assert json.loads(reply)["prompt"] == engine.tokenizer.decode([70] * 50_000)


async def test_plain_http_is_logged_and_dropped(engine, certificate):
    async with secured(engine, certificate) as (http, (host, port), connections):
        with capture_logs() as logged, pytest.raises(ChatError, match="give --url with https"):
            await ChatSession(f"http://{host}:{port}", {}, Screen(), None).model_name()
        await until(lambda: not connections.open)
        assert (await http.get("/health")).status == 200

    assert {(each["event"], each["reason"]) for each in logged} == {("TLS failed", "HTTP_REQUEST")}


async def test_the_terminal_says_why_it_cannot_use_tls(engine, certificate):
    async with certificate.serving(engine) as (url, _), serving(engine) as plain_url:
        with pytest.raises(ChatError, match=r"is not trusted \(unable to .*SSL_CERT_FILE"):
            await ChatSession(url, {}, Screen(), None).model_name()
        with pytest.raises(ChatError, match="does not speak TLS"):
            await ChatSession(plain_url.replace("http", "https"), {}, Screen(), None).model_name()


@pytest.mark.parametrize("wakes", [True, False])
async def test_a_stalled_reader_is_paused_then_failed_then_dropped(engine, certificate, wakes):
    body = GREEDY | {"stream": True, "logprobs": 20}
    async with secured(engine, certificate) as (http, _, connections):
        await (await http.get("/health")).read()
        [connection] = connections.open
        wire = connection.wire
        wire.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        reply = await http.post("/v1/completions", json=body)
        reply.connection.transport.set_read_buffer_limits(1)
        reply.connection.transport.pause_reading()
        # More than the two small buffers of the kernel can still take.
        _, high_water = wire.get_write_buffer_limits()
        await until(lambda: wire.get_write_buffer_size() > high_water // 2)
        while connection.on_stall:
            connection.look()
        await until_idle(engine)
        assert connections.have_unsent_bytes
        if not wakes:
            for _ in range(30):
                connection.look()
            assert wire.is_closing()
            return reply.close()
        reply.connection.transport.resume_reading()
        *chunks, last = sse_chunks(await reply.read())

    received = token_ids(chunk["choices"][0] for chunk in chunks)
    assert received == await greedy(engine, len(received))
    assert last["error"]["code"] == "reader_stalled"


async def test_a_writer_is_paused_as_early_as_without_tls(certificate):
    class Writer(asyncio.Protocol):
        written, is_paused = 0, False

        def connection_made(self, transport):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            while not self.is_paused:
                transport.write(bytes(1024))
                self.written += 1024

        def pause_writing(self):
            self.is_paused = True

    context = load_context(str(certificate.file), str(certificate.key_file))
    connections, writer = Connections(Limits(), context), Writer()
    accept = partial(Connection, connections, lambda: writer)
    async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1") as listener:
        address = listener.sockets[0].getsockname()
        _, client = await asyncio.open_connection(*address, ssl=certificate.client_context)
        await until(lambda: writer.is_paused)
        client.transport.abort()
        await until(lambda: not connections.open)

    assert writer.written < 2**18


async def test_a_client_that_leaves_ends_its_request(engine, certificate):
    body = json.dumps(GREEDY | {"stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    async with secured(engine, certificate) as (_, address, connections):
        reader, writer = await asyncio.open_connection(*address, ssl=certificate.client_context)
        writer.write(head % len(body) + body)
        await reader.readuntil(b"data:")
        steps = engine.stats().steps
        writer.close()
        await until(lambda: not connections.open)
        await until_idle(engine)

    assert engine.stats().steps - steps < engine.context_length / 2

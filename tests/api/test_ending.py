"""A real server under a signal or a stuck device, and what it logs on the way."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from headrace.api.access import KEY_PROTOCOL
from tests.support.server import HEADRACE, LAST_EVENTS, run_server, strict_json

KEY = "sk-hidden"
BEARER = {"Authorization": f"Bearer {KEY}"}
LONG = {"ignore_eos": True, "stream": True, "return_token_ids": True}
ROUTES = {
    "/v1/completions": {"prompt": [1]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": {"prompt": [1]},
}
CREATE = LONG | {"type": "response.create", "prompt": [1]}

# `headrace`, with a device that hangs once a file appears, and a thread that Python would wait for.
WITH_STUCK_DEVICE = """
import asyncio, os, threading
from headrace.api import cli
from headrace.backends.clock import ClockDevice

receive, forever = ClockDevice.receive, threading.Event().wait

async def receive_until_stuck(self):
    if os.path.exists("stuck"):
        await asyncio.Event().wait()
    return await receive(self)

ClockDevice.receive, ClockDevice.close = receive_until_stuck, lambda self: forever()
threading.Thread(target=forever).start()
cli._EXIT_SECONDS = 0.1
cli.main()
"""


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatting")
    for path in tiny_llama.iterdir():
        if path.name != "chat_template.jinja":
            (folder / path.name).symlink_to(path)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    return folder


def open_socket(server, **options):
    url = server.base_url.replace("http", "ws") + "/responses"
    return connect(url, max_queue=None, **options or {"additional_headers": BEARER})


def next_of(ws, types=LAST_EVENTS):
    while (event := strict_json(ws.recv()))["type"] not in types:
        pass
    return event


@contextmanager
def streams_on_every_route(server):
    """Gives a function that reads them all to their ends, and returns their error messages."""

    def last_error(reply):
        frames = [line[6:] for line in reply.read().splitlines() if line.startswith(b"data: {")]
        last = strict_json(frames[-1])
        return last.get("response", last)["error"]["message"]

    with ExitStack() as stack:
        replies = []
        for path, body in ROUTES.items():
            request = urllib.request.Request(server.url + path, json.dumps(LONG | body).encode())
            replies.append(stack.enter_context(urllib.request.urlopen(request)))
        ws = stack.enter_context(open_socket(server))
        ws.send(json.dumps(CREATE))
        next_of(ws, {"response.created"})
        yield lambda: [*map(last_error, replies), next_of(ws)["response"]["error"]["message"]]


def send_raw(server, data):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as raw:
        raw.sendall(data)
        return raw.recv(100).split()[1]


def check_ids_and_secrets(server):
    body = {"prompt": "hidden", "max_tokens": 1}
    for given, is_kept in ("mine-1", True), ("a] ready hidden=1", False), ("x" * 129, False):
        headers = BEARER | {"X-Request-Id": given}
        request_id = server.request("/v1/completions", body, headers=headers)[1]["X-Request-Id"]
        assert (request_id == given) == is_kept
        server.wait_for_log(f'"request ended".* "request_id": "{request_id}"')
    assert server.request("/v1/completions?hidden", body)[0] == 401
    assert send_raw(server, b"GET / HTTP/1.1\r\nAuthorization: hidden\x00\r\n\r\n") == b"400"
    with open_socket(server, additional_headers=BEARER, subprotocols=["hidden"]):
        pass
    with open_socket(server, subprotocols=["responses", KEY_PROTOCOL + KEY]):
        pass
    server.wait_for_log("malformed HTTP")
    assert "hidden" not in server.log


def check_terminal_chat(server):
    command = [HEADRACE, "chat", "--url", server.url, "--max-tokens", "1"]
    refused = subprocess.run(command, input=b"a\n", capture_output=True)
    admitted = subprocess.run([*command, "--api-key", KEY], input=b"a\n", capture_output=True)
    assert (refused.returncode, admitted.returncode) == (1, 0)
    assert b"--api-key" in refused.stderr


def test_a_guarded_server_keeps_secrets_and_lets_its_stream_finish(tmp_path, model):
    # It would outlast the test's own time limit if it waited out the grace period.
    flags = ["--device", "fake:1", "--api-key", KEY, "--grace-seconds", "9999"]
    with run_server(tmp_path, model, *flags) as server:
        server.wait_ready()
        check_ids_and_secrets(server)
        check_terminal_chat(server)
        with open_socket(server) as ws:
            ws.send(json.dumps(CREATE | {"window": 1, "max_output_tokens": 20}))
            response_id = next_of(ws, {"response.created"})["response"]["id"]

            server.process.terminate()
            server.wait_for_log("draining")

            assert server.request("/health")[0] == 503
            for path, body in ROUTES.items():
                status, headers, _ = server.request(path, body, headers=BEARER)
                assert (status, headers["Retry-After"]) == (503, "1")
            with pytest.raises(InvalidStatus, match="503"):
                open_socket(server)
            ws.send(json.dumps(CREATE | {"stream_id": "late"}))
            assert next_of(ws)["status"] == 503
            ws.send(
                json.dumps({"type": "response.credit", "response_id": response_id, "tokens": 99})
            )
            assert next_of(ws)["response"]["usage"]["output_tokens"] == 20
            with pytest.raises(ConnectionClosedOK, match="1001"):
                ws.recv()
        assert server.process.wait() == 0


def test_streams_that_outlast_the_grace_period_end_with_an_error(tmp_path, model):
    with run_server(tmp_path, model, "--device", "fake:100", "--grace-seconds", "0.1") as server:
        server.wait_ready()
        with streams_on_every_route(server) as endings:
            server.process.send_signal(signal.SIGINT)

            assert endings() == ["the engine is closed"] * 4
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_a_second_signal_exits_at_once(tmp_path, model):
    with run_server(tmp_path, model, "--device", "fake:100", "--grace-seconds", "9999") as server:
        server.wait_ready()
        with streams_on_every_route(server):
            server.process.terminate()
            server.wait_for_log("draining")
            server.process.terminate()

            assert server.process.wait() == 128 + signal.SIGTERM


def test_a_stuck_step_fails_every_stream_and_ends_the_process(tmp_path, model):
    command = [sys.executable, "-c", WITH_STUCK_DEVICE]
    flags = ["--device", "fake:100", "--step-timeout", "1.5"]
    with run_server(tmp_path, model, *flags, command=command) as server:
        server.wait_ready()
        with streams_on_every_route(server) as endings:
            (tmp_path / "stuck").touch()

            assert ["step_timeout" in message for message in endings()] == [True] * 4
            assert server.request("/health")[0] == 503
        assert server.process.wait() == 1

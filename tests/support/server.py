"""Real servers, in a process of their own or in the test's, and checks on what they send."""

import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from openai.types.responses.responses_server_event import ResponsesServerEvent
from pydantic import TypeAdapter

from headrace.api.app import listening
from headrace.api.served_model import ServedModel

HEADRACE = str(Path(sys.executable).with_name("headrace"))
LAST_EVENTS = {"response.completed", "response.incomplete", "response.failed", "error"}
PATIENCE_SECONDS = 200
"""Ends a hang where pytest's own timeout does not apply."""

_server_event = TypeAdapter(ResponsesServerEvent)


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = self.wait_for_event("listening")["url"]
        self.base_url = f"{self.url}/v1"

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_exited = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not has_exited, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def wait_for_event(self, event):
        return json.loads(self.wait_for_log(rf'(?m)^{{.*"event": "{event}".*\n')[0])

    def wait_ready(self):
        return self.wait_for_event("ready")

    def request(self, path, body=None, method=None, headers=None):
        """The status, headers and bytes of the reply. Unlike the SDK, it sends any body."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            reply = urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read()


@contextmanager
def run_server(folder, model, *flags, command=(HEADRACE,)):
    """Start a server on a free port. It is listening, but may still be loading."""
    log_path = folder / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "serve", model, "--port", "0", *flags], stderr=log, cwd=folder
        )
    try:
        yield Server(process, log_path)
    finally:
        process.kill()
        process.wait()


@asynccontextmanager
async def serving(engine, responses=None, *, limits=None, access=None):
    """Serve an open engine from this process, and give the URL."""
    served = ServedModel(engine.model, responses, limits)
    served.attach(engine)
    async with listening(served, "127.0.0.1", 0, access) as url:
        yield url


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def sse_chunks(data):
    """Each frame must be one line of data, as some clients can parse nothing else."""
    *frames, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert frames, "any claim about every chunk would hold"
    assert all(frame.startswith(b"data: {") and len(frame.splitlines()) == 1 for frame in frames)
    return [strict_json(frame.removeprefix(b"data: ")) for frame in frames]


def checked_event(data):
    """The SDK builds events without validating them, so every test reads them through here."""
    strict_json(data)
    return _server_event.validate_json(data, strict=True)


def next_event(socket):
    return checked_event(socket.recv_bytes())


def read_until(socket, types=LAST_EVENTS):
    events = [next_event(socket)]
    while events[-1].type not in types:
        events.append(next_event(socket))
    return events


async def async_read_until(socket, types=LAST_EVENTS):
    events = [checked_event(await socket.recv_bytes())]
    while events[-1].type not in types:
        events.append(checked_event(await socket.recv_bytes()))
    return events


def deltas_of(events):
    return [event for event in events if event.type == "response.output_text.delta"]

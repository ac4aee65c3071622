"""A real `headrace serve` process, and checks on what it sends."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from openai.types.responses.responses_server_event import ResponsesServerEvent
from pydantic import TypeAdapter

HEADRACE = str(Path(sys.executable).with_name("headrace"))
LAST_EVENTS = {"response.completed", "response.incomplete", "response.failed", "error"}

_server_event = TypeAdapter(ResponsesServerEvent)


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = self.wait_for_log(r"listening +url=(\S+)")[1]
        self.base_url = f"{self.url}/v1"

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        while True:
            has_exited = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not has_exited, self.log
            time.sleep(0.02)

    def wait_ready(self):
        self.wait_for_log(r"\] ready ")

    def request(self, path, body=None, method=None):
        """The status, headers and bytes of the reply. Unlike the SDK, it sends any body."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, method=method)
        try:
            reply = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read()


@contextmanager
def run_server(folder, model, *flags):
    """Start a server on a free port. It is listening, but may still be loading."""
    log_path = folder / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [HEADRACE, "serve", os.fspath(model), "--port", "0", *flags], stderr=log
        )
    try:
        yield Server(process, log_path)
    finally:
        process.kill()
        process.wait()


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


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


def deltas_of(events):
    return [event for event in events if event.type == "response.output_text.delta"]

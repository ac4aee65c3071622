"""The unit and the nginx block of docs/deployment.md, with only paths and addresses changed."""

import configparser
import json
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import anyio
import pytest

from headrace import AsyncEngine
from headrace.api.access import Access
from headrace.api.cli import build_parser
from headrace.api.limits import Limits
from tests.support.fake_device import FakeDevice, until, until_idle
from tests.support.manual_samples import SAMPLES
from tests.support.server import HEADRACE, LAST_EVENTS, serving
from tests.support.tls import Certificate

pytestmark = pytest.mark.anyio

[UNIT] = SAMPLES["deployment.md#a-systemd-service"]
[BLOCK] = SAMPLES["deployment.md#behind-nginx"]
KEY = "secret"
REQUEST = {"prompt": [1], "ignore_eos": True, "return_token_ids": True}
# What surrounds the block in nginx.conf. One process, which writes only to the test's folder.
NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    %s
}
"""


def program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.fail(f"this needs {name}: apt install {package}", pytrace=False)


def replaced(text, changes):
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, str(new))
    return text


def service():
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    return unit["Service"]


def service_flags():
    _, *words = shlex.split(service()["ExecStart"])
    return build_parser().parse_args([*words, "--api-key", KEY])


def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    unit = tmp_path / "headrace.service"
    unit.write_text(replaced(UNIT, {"/opt/headrace/bin/headrace": HEADRACE}))

    command = [program("systemd-analyze", "systemd"), "verify", unit]
    done = subprocess.run(command, capture_output=True, text=True)

    # A misspelt setting is only a warning, and other units of the machine may have some.
    assert [line for line in done.stderr.splitlines() if unit.name in line] == []
    assert done.returncode == 0
    assert float(service()["TimeoutStopSec"]) > service_flags().grace_seconds


@pytest.fixture
def device(monkeypatch):
    return FakeDevice().install(monkeypatch)


@pytest.fixture
async def engine(tiny_llama, device):
    async with AsyncEngine(tiny_llama) as engine:
        yield engine


@asynccontextmanager
async def nginx(folder, certificate, upstream):
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    changes = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "http://127.0.0.1:8000": upstream,
        "/etc/ssl/headrace/fullchain.pem": certificate.file,
        "/etc/ssl/headrace/privkey.pem": certificate.key_file,
    }
    (folder / "nginx.conf").write_text(NGINX_CONF % replaced(BLOCK, changes))
    command = [program("nginx", "nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            # It writes this file once it listens.
            await until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield port
        finally:
            process.kill()


@pytest.fixture
async def http(engine, tmp_path):
    """A page of the site that the block names, in front of the server that the unit starts."""
    certificate, flags = Certificate(tmp_path), service_flags()
    [name] = flags.allow_host
    assert f"server_name {name};" in BLOCK
    async with (
        serving(engine, access=Access.from_flags(flags)) as upstream,
        nginx(tmp_path, certificate, upstream) as port,
        aiohttp.ClientSession(
            f"https://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(ssl=certificate.client_context),
            headers={"Host": name, "Origin": f"https://{name}", "Authorization": f"Bearer {KEY}"},
        ) as http,
    ):
        yield http


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses"])
async def test_an_event_arrives_before_the_next_token_is_made(http, engine, device, path):
    device.hold(after=1)
    with anyio.fail_after(30):
        reply = await http.post(path, json=REQUEST | {"stream": True})
        assert reply.status == 200
        events = (json.loads(line[6:]) async for line in reply.content if line[:6] == b"data: ")
        async for event in events:
            if event.get("choices", [event])[0].get("token_ids"):
                break
    assert (engine.stats().steps, engine.stats().running) == (1, 1)

    reply.connection.transport.abort()
    await until(lambda: not engine.stats().running)  # nginx has passed on the disconnect.
    device.release()
    await until_idle(engine)


async def test_a_websocket_carries_a_token_at_once_and_a_cancel_back(http, engine, device):
    device.hold(after=1)
    with anyio.fail_after(30):
        async with http.ws_connect("/v1/responses") as ws:
            await ws.send_json(REQUEST | {"type": "response.create"})
            while not (await ws.receive_json()).get("token_ids"):
                pass
            await ws.send_json({"type": "response.cancel"})
            while (event := await ws.receive_json())["type"] not in LAST_EVENTS:
                pass
    device.release()

    assert event["response"]["usage"]["output_tokens"] == 1


async def test_the_largest_body_gets_through(http):
    body = json.dumps(REQUEST | {"max_tokens": 1}).encode().ljust(Limits().max_body_bytes)

    async def pieces():
        yield body

    assert (await http.post("/v1/completions", data=pieces())).status == 200

"""What a request leaves in the log."""

import aiohttp
import pytest
import structlog
from structlog.contextvars import merge_contextvars

from headrace import AsyncEngine
from tests.support.fake_device import until
from tests.support.server import serving

pytestmark = pytest.mark.anyio

TRACE, SPAN = "ab" * 16, "cd" * 8
SHORT = {"prompt": [1], "max_output_tokens": 1}


@pytest.fixture(scope="module")
async def http(tiny_llama):
    async with (
        AsyncEngine(tiny_llama) as engine,
        serving(engine) as url,
        aiohttp.ClientSession(url) as http,
    ):
        yield http


@pytest.fixture
def logged():
    with structlog.testing.capture_logs([merge_contextvars]) as entries:
        yield entries


def ids_in(entries):
    return {(entry.get("trace_id"), entry.get("span_id")) for entry in entries}


async def test_trace_ids_are_in_every_line_of_their_request_alone(http, logged):
    headers = {"traceparent": f"00-{TRACE}-{SPAN}-01"}
    async with http.ws_connect("/v1/responses", headers=headers) as ws:
        await ws.send_json(SHORT | {"type": "response.create"})
        for body in (SHORT, SHORT | {"background": True}, SHORT | {"top_p": 7}):
            await (await http.post("/v1/responses", json=body, headers=headers)).read()
        await until(lambda: sum(entry["event"] == "request ended" for entry in logged) == 3)
    assert "request failed" in {entry["event"] for entry in logged}
    assert ids_in(logged) == {(TRACE, SPAN)}

    logged.clear()
    await (await http.post("/v1/responses", json=SHORT)).read()  # On a connection used above.
    assert ids_in(logged) == {(None, None)}


@pytest.mark.parametrize(
    ("header", "is_kept"),
    [
        (f"01-{TRACE}-{SPAN}-00-more", True),
        (f"00-{TRACE}-{SPAN}-00-more", False),
        (f"ff-{TRACE}-{SPAN}-00", False),
        (f"00-{'0' * 32}-{SPAN}-00", False),
        (f"00-{TRACE}-{'0' * 16}-00", False),
        (f"00-{TRACE.upper()}-{SPAN}-00", False),
        ('"level": "error"', False),
    ],
)
async def test_a_bad_traceparent_is_ignored(http, logged, header, is_kept):
    async with http.get("/health", headers={"traceparent": header}) as reply:
        assert reply.status == 200
    assert ids_in(logged) == {(TRACE, SPAN) if is_kept else (None, None)}


async def test_the_debug_line_names_the_route_and_not_the_clients_path(http, logged):
    for path in ("/v1/models/secret", "/secret"):
        await (await http.get(path)).read()

    routes = [entry["route"] for entry in logged if entry["log_level"] == "debug"]
    assert routes == ["/v1/models/{name}", None]

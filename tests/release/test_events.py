"""The released events of the Responses API are still sent and still acted on."""

import pytest

from headrace import Chat
from tests.release.client import FAILING, events_until, sse_events
from tests.release.surface import WIRE
from tests.support.chats import generated, tool, user, written_calls

pytestmark = pytest.mark.anyio

EVENTS = WIRE["events"]
NO_PARAMETERS = {"type": "object", "properties": {}}
SHORT = {"prompt": [1], "max_output_tokens": 1, "ignore_eos": True}


@pytest.fixture
def requests(engine_and_device):
    """Between them, they make every kind of item and end in every way."""
    engine, device = engine_and_device
    tokenizer = engine.tokenizer
    prompt = tokenizer.encode_chat(Chat([user("Time?")], tools=[tool("clock", NO_PARAMETERS)]))
    reply = "<think>Hm.</think>Looking." + written_calls("hermes", ("clock", "{}"))
    device.model.scripts[tuple(prompt)] = [*generated(tokenizer, reply), tokenizer.eos_token_id]
    clock = {"type": "function", "name": "clock", "parameters": NO_PARAMETERS}
    return [{"input": "Time?", "tools": [clock]}, SHORT, {"prompt": FAILING}]


async def test_a_socket_sends_every_event(http, requests):
    messages = [{"type": "response.create", **request} for request in requests]
    steer = {"type": "response.steer", "previous_response_id": "resp_0", "input": "Faster"}
    sent = set()
    async with http.ws_connect("/v1/responses") as socket:
        for message in [*messages, steer, {"type": "unknown"}]:
            await socket.send_json(message)
            sent |= {event["type"] for event in await events_until(socket, EVENTS["socket_only"])}
    assert {*EVENTS["server"], *EVENTS["socket_only"]} - sent == set()


async def test_a_stream_over_http_sends_every_event(http, requests):
    sent = set()
    for request in requests:
        async with http.post("/v1/responses", json=request | {"stream": True}) as reply:
            sent |= {event["type"] for event in await sse_events(reply)}
    assert set(EVENTS["server"]) - sent == set()


@pytest.mark.parametrize(("kind", "answer"), EVENTS["client"].items())
async def test_a_clients_event_is_acted_on(http, kind, answer):
    async with http.ws_connect("/v1/responses") as socket:
        # After one token it waits for credit, so all that follows is an answer to the event.
        waiting = SHORT | {"max_output_tokens": 9, "window": 1}
        await socket.send_json({"type": "response.create", **waiting})
        target = (await events_until(socket, {"response.output_text.delta"}))[0]["response"]["id"]
        fields = {
            "response.create": SHORT | {"stream_id": "other"},
            "response.cancel": {"response_id": target},
            "response.credit": {"response_id": target, "tokens": 1},
            "response.resume": {"response_id": target, "starting_after": -1, "stream_id": "other"},
            "response.steer": {"previous_response_id": target, "input": "Faster"},
        }[kind]

        await socket.send_json({"type": kind, **fields})

        event = (await events_until(socket, {answer}))[-1]
        assert (event["type"], event.get("stream_id")) == (answer, fields.get("stream_id"))

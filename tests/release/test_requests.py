"""The released routes answer, and read the fields that they read."""

import pytest

from tests.release.client import events_until
from tests.release.surface import WIRE
from tests.support.chats import user

pytestmark = pytest.mark.anyio

BODIES = {
    "/v1/completions": {"prompt": "hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [user("hello")], "max_tokens": 2},
    "/v1/responses": {"input": "hello", "max_output_tokens": 2},
    "/tokenize": {"prompt": "hello"},
    "/detokenize": {"tokens": [5]},
}
FIELDS = dict(WIRE["fields"])
SAMPLING = FIELDS.pop("sampling")
NONSENSE = [[0.5], "fits no field"]


def with_field(body, field, value):
    outer, _, inner = field.partition(".")
    return body | {outer: {inner: value} if inner else value}


@pytest.mark.parametrize("route", WIRE["routes"])
async def test_a_route_answers(engine, http, route):
    async with http.post("/v1/responses", json=BODIES["/v1/responses"]) as stored:
        method, path = route.format(model=engine.model, id=(await stored.json())["id"]).split()
    async with http.request(method, path, json=BODIES.get(path)) as reply:
        assert reply.status == 200, await reply.text()


@pytest.mark.parametrize(
    ("path", "field"), [(path, field) for path in FIELDS for field in SAMPLING | FIELDS[path]]
)
async def test_a_field_is_taken_and_not_just_ignored(http, path, field):
    body, value = BODIES[path], (SAMPLING | FIELDS[path])[field]
    async with http.post(path, json=with_field(body, field, value)) as reply:
        assert reply.status == 200, await reply.text()
    # An unknown field passes too, so only a refusal shows that this one is read.
    async with http.post(path, json=with_field(body, field, NONSENSE)) as reply:
        error = (await reply.json()).get("error") or {}
        assert (error.get("code"), error.get("param")) == ("invalid_value", field)


async def test_the_fields_of_chaining_and_of_the_socket_are_read(http):
    create = {"type": "response.create", "max_output_tokens": 2, "ignore_eos": True}
    raw = {"prompt": [1, 5], "window": 2, "supersede": "lane"}
    async with http.ws_connect("/v1/responses") as socket:

        async def last_event(fields):
            await socket.send_json(create | fields)
            return (await events_until(socket))[-1]

        parent = (await last_event({"input": "hello"}))["response"]["id"]
        chained = {"input": "hello", "previous_response_id": parent, "keep_chars": 1}
        for fields in (raw, chained):
            assert (await last_event(fields))["type"] == "response.incomplete"
            for field in fields:
                assert (await last_event(fields | {field: NONSENSE}))["error"]["param"] == field

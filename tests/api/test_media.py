"""Only a model's text is served, so every route that takes parts refuses the other kinds."""

import aiohttp
import pytest

from headrace import AsyncEngine
from tests.support.chats import user
from tests.support.server import serving

pytestmark = pytest.mark.anyio

CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}


@pytest.fixture(scope="module")
async def session(tiny_llama):
    async with (
        AsyncEngine(tiny_llama, device="fake") as engine,
        serving(engine) as url,
        aiohttp.ClientSession(url) as session,
    ):
        yield session


async def error_of(session, path, body):
    async with session.post(path, json=body) as reply:
        assert reply.status == 400
        return (await reply.json())["error"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "file"])
async def test_part_of_a_message_is_refused_by_its_type(session, path, kind):
    error = await error_of(session, path, {"messages": [user([{"type": kind, kind: {}}])]})
    assert error["param"] == "messages"
    assert f"'{kind}'" in error["message"]


@pytest.mark.parametrize("is_result", [False, True], ids=["message", "tool's result"])
@pytest.mark.parametrize("kind", ["input_image", "input_audio", "input_video", "input_file"])
async def test_part_of_an_input_is_refused_by_its_type_on_both_transports(session, kind, is_result):
    parts = [{"type": "input_text", "text": "Look"}, {"type": kind}]
    result = {"type": "function_call_output", "call_id": "1", "output": parts}
    body = {"input": [user("hello"), CALL, result] if is_result else [user(parts)]}
    async with session.ws_connect("/v1/responses") as socket:
        await socket.send_json({"type": "response.create", **body})
        over_socket = (await socket.receive_json())["error"]
    for error in (over_socket, await error_of(session, "/v1/responses", body)):
        assert error["param"] == "input"
        assert f"'{kind}'" in error["message"]

import aiohttp
import openai
import pytest
from openai.types import Model

from headrace.api.access import Access
from headrace.api.app import listening
from headrace.api.limits import Limits
from headrace.api.served_model import ServedModel
from tests.support import SMOLLM
from tests.support.server import read_until, strict_json


def test_the_one_model_is_listed(client):
    [model] = client.models.list()

    assert Model.model_validate(model.to_dict(), strict=True).id == SMOLLM
    assert (model.root, model.max_model_len) == (SMOLLM, 8192)
    assert client.models.retrieve(SMOLLM) == model


@pytest.mark.anyio
@pytest.mark.parametrize("state", ["loading", "draining", "full"])
async def test_a_server_that_is_not_ready_is_alive_and_says_so_without_a_key(state):
    served = ServedModel("smol", limits=Limits(max_connections=0 if state == "full" else 9))
    served.is_draining = state == "draining"
    async with (
        listening(served, "127.0.0.1", 0, Access(api_key="secret")) as url,
        aiohttp.ClientSession(url) as http,
    ):
        live, health = await http.get("/live"), await http.get("/health")

        assert (live.status, await live.json()) == (200, {"status": "alive"})
        assert health.status == 503


def test_another_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError) as refusal:
        client.completions.create(model="other", prompt="Hi")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/v1/nothing", 404),
        ("GET", "/v1/models/other", 404),
        ("DELETE", "/v1/completions", 405),
        ("GET", "/v1/responses", 400),
    ],
)
def test_wrong_routes_and_methods_get_openai_errors(server, method, path, expected):
    status, _, data = server.request(path, method=method)

    assert status == expected
    assert strict_json(data)["error"]["type"] == "invalid_request_error"


def test_a_body_over_the_limit_is_refused(server):
    status, _, data = server.request("/v1/completions", b" " * (Limits().max_body_bytes + 1))

    assert status == 413
    assert str(Limits().max_body_bytes) in strict_json(data)["error"]["message"]


def test_the_log_has_request_ids_and_no_prompts(server, client, socket):
    reply = client.completions.create(model=SMOLLM, prompt="my secret", max_tokens=1)
    socket.send({"type": "response.create", "input": [{"role": "my secret", "content": "x"}]})
    read_until(socket)

    server.wait_for_log(reply.id)
    assert "secret" not in server.log

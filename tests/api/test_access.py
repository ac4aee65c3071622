"""Who gets in, and what a model's files and a client's text cannot do."""

import json
import shutil
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest

from headrace import AsyncEngine, LoadError
from headrace.api.access import KEY_PROTOCOL, KEY_VARIABLE, Access
from headrace.api.cli import build_parser
from tests.support.server import serving

pytestmark = pytest.mark.anyio

KEY, PAGE = "sk-right", "https://app.example"
BEARER = {"Authorization": f"Bearer {KEY}"}
# It renders the user's text, or on request reaches for Python's classes.
TEMPLATE = """{% if escape %}{{ ''.__class__.__mro__[1].__subclasses__() }}{% endif -%}
{% for message in messages %}{{ message.content }}{% endfor %}"""


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture(scope="module")
async def engine(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("access") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    async with AsyncEngine(folder) as engine:
        yield engine


def access_of(*flags):
    return Access.from_flags(build_parser().parse_args(["serve", "model", *flags]))


@asynccontextmanager
async def guarded(engine, *flags):
    async with serving(engine, access=access_of(*flags)) as url, aiohttp.ClientSession(url) as http:
        yield http


async def statuses(http, headers):
    """Of a plain request and of a websocket's handshake."""
    async with http.get("/v1/models", headers=headers) as reply:
        try:
            async with http.ws_connect("/v1/responses", headers=headers):
                return reply.status, 101
        except aiohttp.WSServerHandshakeError as refusal:
            return reply.status, refusal.status


async def test_only_the_right_key_gets_in(engine):
    async with guarded(engine, "--api-key", KEY) as http:
        for wrong in (
            "",
            "Bearer ",
            "Bearer sk-righ",
            f"Bearer {KEY}t",
            f"Basic {KEY}",
            "Bearer é",
        ):
            assert await statuses(http, {"Authorization": wrong}) == (401, 401)
        assert await statuses(http, BEARER) == (200, 101)
        for path in ("/v1/completions", "/v1/responses/x/cancel", "/tokenize", "/nothing"):
            async with http.post(path, params={"api_key": KEY}) as reply:
                assert (await reply.json())["error"]["code"] == "invalid_api_key"
                assert reply.headers["WWW-Authenticate"] == "Bearer"
        async with http.get("/health") as reply:
            assert reply.status == 200


async def test_a_browser_presents_the_key_as_a_protocol(engine):
    offer = KEY_PROTOCOL + KEY
    async with guarded(engine, "--api-key", KEY) as http:
        for offers, chosen in ([offer, "responses"], "responses"), ([offer], offer):
            async with http.ws_connect("/v1/responses", protocols=offers) as ws:
                assert ws.protocol == chosen
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await http.ws_connect("/v1/responses", protocols=["responses", offer + "x"])


def test_the_key_may_come_from_the_environment_but_not_be_empty(monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert (access_of().api_key, access_of("--api-key", "other").api_key) == (KEY, "other")

    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(SystemExit):
        access_of()
    assert "not empty" in capsys.readouterr().err


async def test_a_foreign_origin_or_host_is_refused_unless_allowed(engine):
    async with guarded(engine, "--allow-origin", PAGE, "--allow-host", "llm.example") as http:
        for origin in ("https://other.example", f"{PAGE}.other", "null", "http://localhost:1"):
            assert await statuses(http, {"Origin": origin}) == (403, 403)
        for host in ("other.example", "localhost.other.example:80", "127.0.0.1.example"):
            assert await statuses(http, {"Host": host, "Origin": f"http://{host}"}) == (403, 403)
        for host in ("localhost:8000", "[::1]:8000", "127.0.0.1", "LLM.example:443"):
            assert await statuses(http, {"Host": host, "Origin": f"http://{host}"}) == (200, 101)
        assert await statuses(http, {"Origin": PAGE}) == (200, 101)


async def test_an_allowed_page_can_read_streams_and_refusals(engine):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-sdk"}
    body = {"prompt": [1], "max_tokens": 1, "stream": True}
    async with guarded(engine, "--api-key", KEY, "--allow-origin", f"{PAGE}:443/") as http:
        preflight = await http.options("/v1/completions", headers=asking | {"Origin": PAGE})
        stream = await http.post("/v1/completions", json=body, headers=BEARER | {"Origin": PAGE})
        refusal = await http.post("/v1/completions", json=body, headers={"Origin": PAGE})
        foreign = await http.options("/v1/completions", headers=asking | {"Origin": "null"})

    replies = (preflight, stream, refusal, foreign)
    assert [(each.status, each.headers.get("Access-Control-Allow-Origin")) for each in replies] == [
        (204, PAGE),
        (200, PAGE),
        (401, PAGE),
        (403, None),
    ]
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-sdk"
    assert len({each.headers["X-Request-Id"] for each in replies}) == 4


async def test_beyond_loopback_any_host_will_do_and_no_key_is_a_warning(engine, monkeypatch):
    warnings = []
    # The test itself stays on loopback.
    monkeypatch.setattr("headrace.api.app.is_loopback", lambda _: False)
    monkeypatch.setattr("headrace.api.app.log", SimpleNamespace(warning=warnings.append))
    async with guarded(engine, "--api-key", KEY) as http:
        assert await statuses(http, BEARER | {"Host": "llm.example"}) == (200, 101)
    assert warnings == []
    async with guarded(engine):
        assert "--api-key" in warnings[0]


async def test_a_chat_template_cannot_leave_its_sandbox(engine):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    escaping = body | {"chat_template_kwargs": {"escape": True}}
    async with guarded(engine) as http:
        assert (await http.post("/v1/chat/completions", json=body)).status == 200
        refusal = await http.post("/v1/chat/completions", json=escaping)
        assert refusal.status == 400
        assert "unsafe" in (await refusal.json())["error"]["message"]


async def test_special_token_text_in_a_message_stays_text_on_every_route(engine):
    text = f"a{engine.tokenizer.info()['eos_token']}b"
    messages = [{"role": "user", "content": text}]
    chat = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    create = {"type": "response.create", "input": text, "max_output_tokens": 1}
    async with guarded(engine) as http, http.ws_connect("/v1/responses") as ws:
        tokens = (await (await http.post("/tokenize", json=chat)).json())["tokens"]
        completion = await (await http.post("/v1/chat/completions", json=chat)).json()
        response = await (await http.post("/v1/responses", json=create)).json()
        await ws.send_json(create)
        while not (usage := (await ws.receive_json()).get("response", {}).get("usage")):
            pass

    assert engine.tokenizer.eos_token_id not in tokens
    assert len(tokens) > len(engine.tokenizer.encode(text))
    assert completion["prompt_token_ids"] == tokens
    assert response["usage"]["input_tokens"] == usage["input_tokens"] == len(tokens)


@pytest.mark.parametrize("hook", ["config.json", "tokenizer_config.json", "pytorch_model.bin"])
async def test_nothing_in_a_models_folder_is_run(tiny_llama, tmp_path, hook):
    folder, trace = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "it-ran"
    (folder / "custom.py").write_text(f"import os; os.mkdir({str(trace)!r})")
    if hook == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
        (folder / hook).write_text(f"cos\nmkdir\n(V{trace}\ntR.")
    elif hook == "config.json":
        update_json(folder / hook, auto_map={"AutoConfig": "custom.Config"}, model_type="custom")
    else:
        code = {"AutoTokenizer": ["custom.Own", "custom.Own"]}
        update_json(folder / hook, auto_map=code, tokenizer_class="Own")

    with suppress(LoadError):
        async with AsyncEngine(folder):
            pass

    assert not trace.exists()

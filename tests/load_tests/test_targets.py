import anyio
import pytest
from aiohttp import web

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.summary import LatencyLimits, summarize
from headrace.load_tests.targets.remote import split_url
from tests.load_tests.mocks import WHOLE_REPLY, frame, replying, run_against, text, usage

pytestmark = pytest.mark.anyio


def delta(finish_reason=None, **fields):
    return frame(choices=[{"delta": fields, "finish_reason": finish_reason}])


LLAMA_CPP_LAST = frame(
    choices=[{"text": "", "finish_reason": "length"}], usage={"completion_tokens": 3}, timings={}
)
VLLM = text("é") + text("b", "length") + usage(3) + b"data: [DONE]\n\n"
CHAT = delta(content="é") + delta(content="b") + delta("length") + usage(3)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("completions", VLLM),
        ("completions", text("é") + text("b") + LLAMA_CPP_LAST),
        ("completions", b": ping\r\n" + VLLM.replace(b"\n", b"\r\n").replace(b"data: ", b"data:")),
        ("chat", delta(role="assistant", content="") + CHAT),
        ("chat", delta(role="assistant", content=None) + CHAT),
    ],
    ids=["vllm", "llama.cpp", "crlf", "vllm chat", "llama.cpp chat"],
)
async def test_only_frames_with_tokens_count_wherever_the_bytes_are_cut(api, body):
    async def dribble(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for byte in body:
            await response.write(bytes([byte]))
            await anyio.sleep(0)
        return response

    [exchange] = (await run_against(dribble, api)).exchanges
    assert (exchange.error, exchange.frame_texts, exchange.output_tokens) == (None, ["é", "b"], 3)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (429, b'{"error": {"message": "slow down"}}', "HTTP 429: slow down"),
        (502, b"Bad\nGateway", "HTTP 502: Bad Gateway"),
        (200, text("a") + frame(error={"message": "died"}) + b"data: [DONE]\n\n", "died"),
        (200, b'error: {"code": 400, "message": "too long"}\n\n', "too long"),
        (200, text("a"), "the stream ended before its reply did"),
        (200, text("a", "abort"), "the server ended the reply with 'abort'"),
        (200, b"data: {oops\n\n", "unreadable frame"),
    ],
)
async def test_errors_are_counted_and_earn_no_throughput(status, body, message):
    summary = summarize(await run_against(replying(body, status), conversations=3), LatencyLimits())
    [(error, count)] = summary.errors.items()
    assert error.startswith(message)
    assert (count, summary.completed, summary.good, summary.output_tokens) == (3, 0, 0, 0)


async def test_a_chat_sends_its_key_its_model_and_the_replies_so_far():
    seen = []

    async def handler(request):
        seen.append((request.path, request.headers["Authorization"], await request.json()))
        return web.Response(body=CHAT)

    first, second = (await run_against(handler, "chat", turns=2, api_key="k")).exchanges
    path, key, body = seen[1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer k", "mock")
    contents = [message["content"] for message in body["messages"]]
    assert contents == [first.turn.prompt, "éb", second.turn.prompt]


async def test_a_later_completion_begins_with_the_earlier_prompt_and_reply():
    prompts = []

    async def handler(request):
        prompts.append((await request.json())["prompt"])
        return web.Response(body=WHOLE_REPLY)

    await run_against(handler, turns=2)
    assert prompts[1].startswith(prompts[0] + "ab")


async def test_a_socket_that_fails_is_replaced_and_one_that_works_is_kept():
    sockets = []

    async def handler(request):
        sockets.append(socket := web.WebSocketResponse())
        await socket.prepare(request)
        async for _ in socket:
            await socket.send_json({"type": "response.output_text.delta", "delta": "a"})
            if len(sockets) == 1:
                await socket.close(code=1011)
            elif len(sockets) == 2:
                await socket.send_json({"type": "error", "error": {"message": "full"}})
            else:
                await socket.send_json({"type": "response.completed", "response": {"id": "r"}})
        return socket

    run = await run_against(handler, "websocket", conversations=4)
    errors = [exchange.error for exchange in run.exchanges]
    assert errors == ["the socket closed with code 1011", "full", None, None]
    assert len(sockets) == 3


@pytest.mark.parametrize(
    ("typed", "base_url", "api"),
    [
        ("localhost:1", "http://localhost:1/v1", "completions"),
        ("http://localhost:1/v1/", "http://localhost:1/v1", "completions"),
        ("https://localhost/x/v1/chat/completions", "https://localhost/x/v1", "chat"),
        ("wss://localhost", "https://localhost/v1", "websocket"),
    ],
)
def test_urls_are_taken_as_people_type_them(typed, base_url, api):
    assert split_url(typed) == (base_url, api)


@pytest.mark.parametrize("typed", ["ftp://localhost", "localhost:port", "http://"])
def test_what_is_no_url_is_refused(typed):
    with pytest.raises(BenchError, match="is not a URL"):
        split_url(typed)

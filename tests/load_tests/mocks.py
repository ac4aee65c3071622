"""Small servers that say what a test tells them to."""

import json
from contextlib import asynccontextmanager
from random import Random

from aiohttp import web

from headrace.load_tests.generator import Load, run_load
from headrace.load_tests.prompts import Shape, made_up
from headrace.load_tests.targets.remote import remote


@asynccontextmanager
async def mock_server(handler):
    async def models(_):
        return web.json_response({"data": [{"id": "mock"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.route("*", "/v1/{route:.+}", handler)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def frame(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def text(piece, finish_reason=None):
    return frame(choices=[{"text": piece, "finish_reason": finish_reason}])


def usage(tokens):
    return frame(choices=[], usage={"prompt_tokens": 4, "completion_tokens": tokens})


WHOLE_REPLY = text("a") + text("b", "length") + usage(2) + b"data: [DONE]\n\n"


def replying(body, status=200):
    async def handler(_):
        return web.Response(body=body, status=status)

    return handler


def conversations(**shape):
    return made_up(Shape(**{"prompt_tokens": 4, "output_tokens": 2} | shape), Random(0))


async def run_against(handler, api="completions", *, turns=1, api_key=None, **load):
    load = Load(**{"conversations": 1, "concurrency": 1} | load)
    async with mock_server(handler) as url, remote(url, api, api_key=api_key) as target:
        return await run_load(target, conversations(turns=turns), load, random=Random(0))

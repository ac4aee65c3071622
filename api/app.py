"""The aiohttp application: its routes, and how it listens."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import anyio
from aiohttp import web
from aiohttp.typedefs import Handler

from headrace.api import limits
from headrace.api.completions.routes import completion_routes
from headrace.api.errors import ApiError, report
from headrace.api.responses.routes import response_routes
from headrace.api.served_model import ServedModel
from headrace.api.tokenizer_routes import tokenizer_routes
from headrace.api.wire import Json, json_response


def build_app(served: ServedModel) -> web.Application:
    stopping = anyio.Event()
    # Two, so that one long text does not hold up the short ones. More would slow the model.
    tokenizing = ThreadPoolExecutor(2, "tokenizer-routes")

    async def announce_stop(_: web.Application) -> None:
        stopping.set()

    async def end_threads(_: web.Application) -> None:
        tokenizing.shutdown(wait=False, cancel_futures=True)

    app = web.Application(middlewares=[_errors_as_json], client_max_size=limits.MAX_BODY_BYTES)
    app.on_shutdown.append(announce_stop)
    app.on_cleanup.append(end_threads)
    app.add_routes(
        [
            web.get("/health", partial(_health, served)),
            web.get("/v1/models", partial(_list_models, served)),
            web.get("/v1/models/{name:.+}", partial(_retrieve_model, served)),
            *completion_routes(served),
            *tokenizer_routes(served, tokenizing),
            *response_routes(served, stopping),
        ]
    )
    return app


@asynccontextmanager
async def listening(served: ServedModel, host: str, port: int) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the URL that was bound."""
    runner = web.AppRunner(
        build_app(served),
        # A disconnect then cancels the handler, which leaves its streams and so aborts them.
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=limits.FLUSH_SECONDS,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=limits.LISTEN_BACKLOG).start()
        address, port = runner.addresses[0][:2]
        yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    finally:
        await runner.cleanup()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPError as refusal:
        error = ApiError(refusal.status, f"{request.method} {request.path}: {refusal.text}")
        if "Allow" in refusal.headers:
            headers["Allow"] = refusal.headers["Allow"]
    except web.RequestPayloadError:
        error = ApiError(400, "the body does not match its Content-Encoding or length")
    except Exception as failure:
        error = report(failure)
    return json_response({"error": error.to_json()}, status=error.status, headers=headers)


async def _health(served: ServedModel, _: web.Request) -> web.Response:
    if not served.ready:
        raise web.HTTPServiceUnavailable(text="the model is loading, or the server is stopping")
    return json_response({"status": "ok"})


async def _list_models(served: ServedModel, _: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_model_json(served)]})


async def _retrieve_model(served: ServedModel, request: web.Request) -> web.Response:
    served.check_name(request.match_info["name"])
    return json_response(_model_json(served))


def _model_json(served: ServedModel) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "headrace",
        # vLLM's additions. Its benchmark finds the tokenizer through `root`.
        "root": served.engine.model,
        "max_model_len": served.engine.context_length,
    }

"""Where the Responses API is served."""

from functools import partial

import anyio
from aiohttp import web

from headrace.api.responses.websocket import serve_websocket
from headrace.api.served_model import ServedModel


def response_routes(served: ServedModel, stopping: anyio.Event) -> list[web.RouteDef]:
    return [web.get("/v1/responses", partial(serve_websocket, served, stopping))]

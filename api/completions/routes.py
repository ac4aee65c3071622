"""Where completions are served."""

from functools import partial

from aiohttp import web

from headrace.api.bodies import read_body
from headrace.api.completions.chat_renderer import ChatRenderer
from headrace.api.completions.chat_request import parse_chat_request
from headrace.api.completions.runner import complete
from headrace.api.completions.text_renderer import TextRenderer
from headrace.api.completions.text_request import parse_text_request
from headrace.api.served_model import ServedModel
from headrace.api.wire import new_id


def completion_routes(served: ServedModel) -> list[web.RouteDef]:
    return [
        web.post("/v1/completions", partial(_complete_text, served)),
        web.post("/v1/chat/completions", partial(_complete_chat, served)),
    ]


async def _complete_text(served: ServedModel, http_request: web.Request) -> web.StreamResponse:
    body = await read_body(http_request, served.limits)
    request = parse_text_request(served.request_defaults | body, served.limits.max_choices)
    renderer = partial(TextRenderer, request, served.tokenizer)
    return await complete(served, http_request, new_id("cmpl-"), request, renderer)


async def _complete_chat(served: ServedModel, http_request: web.Request) -> web.StreamResponse:
    request = parse_chat_request(await read_body(http_request, served.limits))
    renderer = partial(ChatRenderer, request)
    return await complete(served, http_request, new_id("chatcmpl-"), request, renderer)

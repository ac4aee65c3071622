"""Sends a reply that is not streamed, which with many choices can still be very long."""

from collections.abc import Iterable
from contextlib import suppress

from aiohttp import web
from anyio.lowlevel import checkpoint

from headrace.api.wire import Json, encode

_MOST_HELD_BYTES = 2**20


async def send_whole(
    request: web.Request, header: Json, choices: Iterable[object], ending: Json
) -> web.StreamResponse:
    """A long one leaves in chunks as its choices are encoded, so that nobody waits for it."""
    chunked = web.StreamResponse(headers={"Content-Type": "application/json"})
    body = bytearray(encode(header)[:-1] + b',"choices":[')
    # A write may notice a disconnect just before aiohttp cancels the handler.
    with suppress(ConnectionError):
        for position, choice in enumerate(choices):
            if len(body) > _MOST_HELD_BYTES:
                await chunked.prepare(request)
                await chunked.write(body)
                await checkpoint()
                body = bytearray()
            body += b"," if position else b""
            body += encode(choice)
        body += b"]," + encode(ending)[1:]
        if not chunked.prepared:
            return web.Response(body=body, content_type="application/json")
        await chunked.write(body)
    return chunked

"""Serves the playground's files, as they are."""

from functools import partial
from importlib.resources import files

from aiohttp import web

_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as HTML, whatever a later edit tries.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # After an upgrade, old scripts must not meet new ones.
    "Cache-Control": "no-cache",
}
_PAGE_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in (files("headrace.api.playground") / "static").iterdir()
    if file.name.rpartition(".")[2] in _CONTENT_TYPES
}
PLAYGROUND_PATHS = frozenset(_PAGE_FILES)
"""These need no key: the page holds no secret, and is where a person types the key."""


def playground_routes() -> list[web.RouteDef]:
    """A route for each file, so no path from a request ever reaches the disk."""
    return [
        web.get(path, partial(_send, file.read_bytes(), file.name.rpartition(".")[2]))
        for path, file in _PAGE_FILES.items()
    ]


async def _send(body: bytes, extension: str, _: web.Request) -> web.Response:
    content_type = _CONTENT_TYPES[extension]
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

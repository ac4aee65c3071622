"""From a URL, as a user types it, to a target."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.targets.sse import SseTarget
from headrace.load_tests.targets.target import Target
from headrace.load_tests.targets.websocket import WebsocketTarget

_ROUTES = {"chat": "/chat/completions", "completions": "/completions", "websocket": "/responses"}
APIS = tuple(_ROUTES)
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_LISTING_SECONDS = 10


def split_url(url: str) -> tuple[str, str]:
    """The base URL, such as http://host/v1, and the API that the URL suggests."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.username:
        raise BenchError(f"{url!r} is not a URL such as http://127.0.0.1:8000/v1")
    origin, path = f"{_SCHEMES[parts.scheme]}://{parts.netloc}", parts.path.rstrip("/")
    for api, route in _ROUTES.items():
        if path.endswith(route):
            return origin + path.removesuffix(route), api
    return origin + (path or "/v1"), "websocket" if parts.scheme[0] == "w" else "completions"


@asynccontextmanager
async def remote(
    url: str, api: str, model: str | None = None, api_key: str | None = None
) -> AsyncIterator[Target]:
    """With no `model`, it takes the first that the server lists."""
    base_url, _ = split_url(url)
    # asyncio allocates 256 KiB for each read, which glibc maps and unmaps every time until it has
    # seen a larger block freed. That was 40% of the client's time per token.
    bytearray(4 * 2**20)
    async with aiohttp.ClientSession(
        # No connection is kept alive: llama.cpp holds a worker for each, or drops it unannounced.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),  # The load generator keeps the time.
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as http:
        model = model or await _first_model(http, f"{base_url}/models")
        if api != "websocket":
            yield SseTarget(http, base_url, model, chat=api == "chat")
            return
        sockets = WebsocketTarget(http, base_url, model)
        try:
            yield sockets
        finally:
            await sockets.close()


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    timeout = aiohttp.ClientTimeout(total=_LISTING_SECONDS)
    try:
        async with http.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                advice = "check --api-key" if response.status in (401, 403) else "give --model"
                raise BenchError(f"{url} answered HTTP {response.status}: {advice}")
            return str((await response.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"cannot reach {url}: {str(error) or 'no answer'}") from None
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{url} lists no model: give --model") from None

"""The page over plain HTTP. What it does in a browser is in tests/browser."""

import re
from posixpath import dirname, join, normpath

import aiohttp
import pytest

from headrace.api.access import KEY_PROTOCOL, Access
from headrace.api.app import listening
from headrace.api.served_model import ServedModel

pytestmark = pytest.mark.anyio

TYPES = {"/": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


@pytest.fixture
async def visitor():
    """One without the key, at a server that is still loading."""
    async with (
        listening(ServedModel("smol"), "127.0.0.1", 0, Access(api_key="secret")) as url,
        aiohttp.ClientSession(url) as session,
    ):
        yield session


async def test_all_that_the_page_refers_to_is_served_from_here_without_a_key(visitor):
    paths = ["/"]
    for path in paths:
        reply = await visitor.get(path)
        assert (reply.status, reply.content_type) == (200, TYPES[path.rpartition(".")[2]]), path
        for link in re.findall(r'(?:src=|href=|from |url\()"([^"]+)"', await reply.text()):
            assert re.fullmatch(r"[\w.][\w./]+", link), f"{path} looks elsewhere for {link}"
            if (linked := normpath(join(dirname(path), link))) not in paths:
                paths.append(linked)

    assert {"/playground/style.css", "/playground/pieces.js"} < set(paths)


async def test_the_policy_allows_no_inline_code_and_no_other_origin(visitor):
    policy = (await visitor.get("/")).headers["Content-Security-Policy"]

    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules.pop("require-trusted-types-for") == "'script'"
    assert rules["default-src"] == rules["frame-ancestors"] == rules["base-uri"] == "'none'"
    assert set(rules.values()) == {"'none'", "'self'"}


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/playground/routes.py"])
async def test_nothing_else_is_opened_along_with_the_page(visitor, path):
    assert (await visitor.get(path)).status == 401


@pytest.mark.parametrize(("offered", "status"), [("a%2fb%3d", 200), ("a/b=", 200), ("a%2fb", 401)])
async def test_a_key_may_be_percent_encoded_as_the_page_offers_it(offered, status):
    headers = {"Sec-WebSocket-Protocol": f"responses, {KEY_PROTOCOL}{offered}"}
    async with (
        listening(ServedModel("smol"), "127.0.0.1", 0, Access(api_key="a/b=")) as url,
        aiohttp.ClientSession(url) as session,
    ):
        assert (await session.get("/metrics", headers=headers)).status == status

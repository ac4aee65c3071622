"""Headless Chromium, and a real server whose model says what a test tells it to."""

import os
import shutil
from contextlib import asynccontextmanager

import anyio
import pytest
from playwright.async_api import async_playwright, expect

from tests.api.responses.conftest import model_without_weights, stage  # noqa: F401
from tests.browser.visitor import Visitor
from tests.support.server import serving

# The test's server is the only host that the browser may talk to.
NO_OTHER_HOSTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
NAMES = ("chromium", "chromium-browser", "google-chrome")

expect.set_options(timeout=30_000)  # It only turns a hang into a failure.


@pytest.fixture(scope="session")
async def browser(model_without_weights):  # noqa: F811
    """It comes after the model, which cannot load while this event loop is open."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.exit("install Chromium (apt install chromium), or set CHROMIUM to its path", 1)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path, args=NO_OTHER_HOSTS)


@pytest.fixture
async def visitor(browser):
    async with await browser.new_context() as context:
        visitor = Visitor(await context.new_page())
        yield visitor
    assert not visitor.faults


@pytest.fixture
async def chat(visitor, stage):  # noqa: F811
    async with serving(stage.engine) as url:
        await visitor.open(url)
        yield visitor
        await visitor.page.close()


@pytest.fixture
async def intake(stage):  # noqa: F811
    """While a test holds this lock, the server neither accepts nor refuses a request."""
    lock, accept, held = anyio.Lock(), stage.engine._accept, []

    @asynccontextmanager
    async def accept_when_free(order):
        held.append(lock.locked())
        async with lock:
            pass
        async with accept(order) as accepted:
            yield accepted

    stage.engine._accept = accept_when_free
    yield lock
    assert any(held), "no request waited, so the test showed nothing"

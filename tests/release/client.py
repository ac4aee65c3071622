"""A real server on a fake device, and a plain client of it."""

import json
from contextlib import asynccontextmanager

import aiohttp
import pytest

from headrace import AsyncEngine
from headrace.api.access import Access
from headrace.api.limits import Limits
from tests.support.fake_device import FAIL, FakeDevice
from tests.support.server import LAST_EVENTS, serving

FAILING = (1, 7, 7)
"""A prompt whose logits are not finite."""


@asynccontextmanager
async def fake_engine(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        device = FakeDevice({FAILING: [FAIL]}, step_tokens=1024).install(patch)
        async with AsyncEngine(model, **options) as engine:
            patch.undo()
            yield engine, device


@asynccontextmanager
async def client_of(engine, api_key=None, **limits):
    async with (
        serving(engine, limits=Limits(**limits), access=Access(api_key=api_key)) as url,
        aiohttp.ClientSession(url) as http,
    ):
        yield http


async def events_until(socket, types=LAST_EVENTS):
    """An error ends the wait too, so that a refusal fails a test and does not hang it."""
    events = [await socket.receive_json()]
    while events[-1]["type"] not in {*types, *LAST_EVENTS}:
        events.append(await socket.receive_json())
    return events


async def sse_events(reply):
    lines = (await reply.read()).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

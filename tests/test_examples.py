import sys
from pathlib import Path

import anyio
import pytest

from headrace import AsyncEngine
from tests.support import SMOLLM
from tests.support.server import serving

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parents[1] / "examples"


async def run_example(name, *arguments):
    done = await anyio.run_process([sys.executable, EXAMPLES / name, *arguments], stderr=None)
    return done.stdout.decode().splitlines()


async def test_embed_streams_a_reply_and_completes_two_prompts():
    *reply, numbers, days, stats = await run_example("embed.py")

    assert "Paris" in reply[0]
    assert numbers == "1, 2, 3, 4, 5, [6 tokens]"
    assert days.startswith("Monday, Tuesday, Wednesday")
    assert stats.endswith(" 0 requests still running")


async def test_stream_over_websocket_prints_a_reply():
    async with AsyncEngine(SMOLLM) as engine, serving(engine) as url:
        reply = await run_example("stream_over_websocket.py", f"{url}/v1")

    assert "Paris" in reply[0]

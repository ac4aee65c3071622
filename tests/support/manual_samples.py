"""The manual's samples, and a reader who runs them."""

import argparse
import ast
import inspect
import io
import shlex
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import anyio

import headrace
from tests.support.manual import MANUAL, shell_lines

ADDRESS = "127.0.0.1:8000"


def is_sample(block):
    """Commands that start something long are parsed, not run."""
    commands = ("headrace", "python -m headrace", "make ", "pip install ", "ray ")
    lines = shell_lines(block.code)
    return block.language != "text" and not all(line.startswith(commands) for line in lines)


SAMPLES = {}
for block in filter(is_sample, (block for page in MANUAL.values() for block in page.blocks)):
    SAMPLES.setdefault(block.section, []).append(block.code)


class Reader:
    """Does what the manual shows, to a real engine and its server."""

    def __init__(self, engine, url):
        self.engine, self.url = engine, url

    def local(self, code):
        return code.replace(ADDRESS, self.url.removeprefix("http://"))

    async def python(self, *samples, **names):
        """Gives the samples' variables, and what they printed as `printed`."""
        printed = io.StringIO()
        names["print"] = partial(print, file=printed)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(self.local("".join(samples)), "<sample>", "exec", flags)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, names)
        else:  # It blocks, and the server is on this loop.
            await anyio.to_thread.run_sync(exec, code, names, abandon_on_cancel=True)
        return argparse.Namespace(**names, printed=printed.getvalue())

    async def embedded(self, sample):
        exports = {name: getattr(headrace, name) for name in headrace.__all__}
        return await self.python(sample, engine=self.engine, **exports)

    async def with_sdk(self, sample):
        opening, _ = SAMPLES["websocket.md#the-websocket"]
        return await self.python(opening, sample)

    async def curl(self, sample):
        [line] = shell_lines(self.local(sample))
        return (await anyio.run_process(shlex.split(line))).stdout

    @asynccontextmanager
    async def socket(self):
        async with (
            aiohttp.ClientSession() as client,
            client.ws_connect(f"{self.url}/v1/responses") as socket,
        ):
            yield socket

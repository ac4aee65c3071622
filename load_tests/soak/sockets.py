"""Many sockets streaming at once, and their rate with and without stalled readers beside them."""

import statistics
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import anyio

from headrace.load_tests.soak.raw import PADDING, frame, raw_client
from headrace.load_tests.soak.replies import BadReply, Json, Reply
from headrace.load_tests.soak.server import WatchedServer

LEAST_SHARE = 0.9
PROMPTS = 8
STALLED_TOKENS = 600
"""More than the engine makes for a reader that takes none."""
PATIENCE_SECONDS = 180


@dataclass(frozen=True, slots=True)
class SocketLoad:
    sockets: int = 1000
    stalled: int = 100
    tokens: int = 200
    pairs: int = 3


async def share_kept(server: WatchedServer, sizes: SocketLoad) -> float:
    """The others' rate with stalled readers over their rate with none. Any loss raises."""
    others, shares = sizes.sockets - sizes.stalled, []
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector) as http:
        expected, _ = await _stream_together(http, PROMPTS, max(sizes.tokens, STALLED_TOKENS))

        async def rate(sockets: int) -> float:
            replies, seconds = await _stream_together(http, sockets, sizes.tokens)
            _check(replies, expected, sizes.tokens)
            return sockets * (sizes.tokens - 1) / seconds

        whole = await rate(sizes.sockets)
        print(f"{sizes.sockets:,} sockets at once, all tokens in order: {whole:,.0f} tokens/s")
        for _ in range(sizes.pairs):
            free = await rate(others)
            async with _stalled_readers(server, sizes.stalled, expected):
                beside = await rate(others)
            shares.append(beside / free)
            print(
                f"{others:,} sockets: {beside:,.0f} tokens/s beside {sizes.stalled} stalled, "
                f"{free:,.0f} beside none: {shares[-1]:.1%}",
                flush=True,
            )
    return statistics.median(shares)


async def _stream_together(
    http: aiohttp.ClientSession, count: int, tokens: int
) -> tuple[list[Reply], float]:
    """Each waits after its first token until all have theirs. The time counts from there."""
    replies = [Reply() for _ in range(count)]
    async with AsyncExitStack() as stack:
        with anyio.fail_after(PATIENCE_SECONDS):
            sockets = [
                await stack.enter_async_context(http.ws_connect("/v1/responses")) for _ in replies
            ]
            for index, socket in enumerate(sockets):
                await socket.send_json(_create(index, tokens) | {"window": 1})
            for socket, reply in zip(sockets, replies, strict=True):
                await reply.read_events(socket.receive_str, until_first_token=True)
            started = anyio.current_time()
            async with anyio.create_task_group() as tasks:
                for socket, reply in zip(sockets, replies, strict=True):
                    credit = {"type": "response.credit", "response_id": reply.id, "tokens": tokens}
                    await socket.send_json(credit)
                    tasks.start_soon(reply.read_events, socket.receive_str)
        return replies, anyio.current_time() - started


@asynccontextmanager
async def _stalled_readers(
    server: WatchedServer, count: int, expected: list[Reply]
) -> AsyncIterator[None]:
    """Stalled until the engine has paused them all. Afterwards they must still get everything."""
    async with AsyncExitStack() as stack:
        with anyio.fail_after(PATIENCE_SECONDS):
            clients = [
                await stack.enter_async_context(raw_client(server.url)) for _ in range(count)
            ]
            for index, client in enumerate(clients):
                await client.upgrade()
                await client.send(frame(_create(index, STALLED_TOKENS) | {"metadata": PADDING}))
            await _check_paused(server, count)
        yield
        replies = [Reply() for _ in clients]
        with anyio.fail_after(PATIENCE_SECONDS):
            await _check_paused(server, count)
            async with anyio.create_task_group() as tasks:
                for client, reply in zip(clients, replies, strict=True):
                    tasks.start_soon(reply.read_events, client.receive_text)
        _check(replies, expected, STALLED_TOKENS)


async def _check_paused(server: WatchedServer, count: int) -> None:
    steps, quiet = -1, 0
    while quiet < 100:
        counts = await server.counts()
        steps, quiet = counts.steps, quiet + 1 if counts.steps == steps else 0
        if quiet >= 3 and counts.sequences == count:
            return
        await anyio.sleep(0.1)
    raise BadReply(f"{counts.sequences} streams are paused, not the {count} stalled")


def _create(index: int, tokens: int) -> Json:
    return {
        "type": "response.create",
        "prompt": [10 + index % PROMPTS] * 8,
        "max_output_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "store": False,
    }


def _check(replies: list[Reply], expected: list[Reply], tokens: int) -> None:
    for index, reply in enumerate(replies):
        if reply.token_ids != expected[index % PROMPTS].token_ids[:tokens]:
            raise BadReply(
                f"socket {index} got other tokens than its prompt gets on a quiet server"
            )

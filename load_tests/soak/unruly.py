"""Clients that stall, vanish, cancel and send nonsense. Each visit is one connection."""

import json
from contextlib import suppress
from random import Random

import aiohttp
import anyio

from headrace.load_tests.soak.cases import PATHS, Case
from headrace.load_tests.soak.raw import PADDING, RawClient, frame, raw_client
from headrace.load_tests.soak.replies import BadReply, Json

_LONG_REPLY = 160
_JUNK: list[object] = [
    None,
    True,
    -1,
    0.5,
    2**64,
    float("nan"),
    "",
    "\ud800",
    [],
    [[]],
    [-1],
    {},
    {"a": {}},
]
_FIELDS = ["type", "model", "n", "seed", "stop", "tools", "logit_bias", "regex", "window", "input"]


class Unruly:
    def __init__(
        self, url: str, http: aiohttp.ClientSession, cases: list[Case], longest_stall: float
    ) -> None:
        self._url = url
        self._http = http
        self._cases = cases
        self._socket_cases = [case for case in cases if case.transport == "websocket"]
        self._longest_stall = longest_stall

    async def stall(self, rng: Random) -> None:
        case = rng.choice([case for case in self._cases if case.transport != "plain"])
        # Padded, it would crowd the parents of well-behaved chains out of the small store.
        padding = {"metadata": PADDING, "store": False}
        async with raw_client(self._url) as client:
            await client.send(await _request(client, case, padding))
            await anyio.sleep(rng.uniform(0, self._longest_stall))

    async def vanish(self, rng: Random) -> None:
        """In the middle of its own request, or of the server's answer."""
        async with raw_client(self._url) as client:
            request = await _request(client, rng.choice(self._cases), {})
            if rng.random() < 0.5:
                await client.send(request)
                with anyio.move_on_after(rng.uniform(0, self._longest_stall / 8)):
                    await client.read(rng.randrange(1, 4000))
            await client.send(request[: rng.randrange(len(request))])
            if rng.random() < 0.5:
                client.reset_on_close()
        await anyio.sleep(rng.uniform(0, self._longest_stall / 8))

    async def cancel(self, rng: Random) -> None:
        """Even so, each of its responses must end exactly once."""
        ended: list[str] = []
        async with self._http.ws_connect(PATHS["response"]) as socket:
            for lane in "aab":
                paced = {"stream_id": lane, "window": rng.choice([None, 1, 8])}
                extras = paced | {"background": rng.random() < 0.3}
                await socket.send_json(_long(rng.choice(self._socket_cases)) | extras)
            await anyio.sleep(rng.uniform(0, self._longest_stall / 4) * rng.randrange(2))
            for lane in rng.sample("aab", 3):
                await socket.send_json({"type": "response.cancel", "stream_id": lane})
            while len(ended) < 3:
                event = await socket.receive_json()
                if event["type"] in ("error", "response.failed"):
                    raise BadReply(f"a cancel led to {event}")
                if event["type"] in ("response.completed", "response.incomplete"):
                    ended.append(event["response"]["id"])
        if len(set(ended)) < 3:
            raise BadReply("a cancelled response ended twice")
        await anyio.sleep(rng.uniform(0, self._longest_stall / 4))

    async def babble(self, rng: Random) -> None:
        """Whatever it sends, the server must not take the blame."""
        case = rng.choice(self._cases)
        body = case.body(max_tokens=2)
        # No junk in the token limit: unset, a reply would fill the context.
        name = rng.choice([*_FIELDS, *(name for name in body if not name.startswith("max_"))])
        data = json.dumps(body | {name: rng.choice(_JUNK)}).encode()
        data = rng.choice([data, data, data[:-5], rng.randbytes(50), b"[" * 5000])
        if rng.random() < 0.2:
            async with raw_client(self._url) as client:
                if case.transport == "websocket":
                    await client.upgrade()
                with suppress(ConnectionError), anyio.move_on_after(0.1):
                    await client.send(rng.randbytes(200))
                    await client.read(1000)
        elif case.transport == "websocket":
            async with self._http.ws_connect(PATHS["response"]) as socket:
                await socket.send_bytes(data)
                _check_blame((await socket.receive_json()).get("status", 200), data)
        else:
            async with self._http.post(PATHS[case.route], data=data) as answer:
                _check_blame(answer.status, data)
        await anyio.sleep(rng.uniform(0, self._longest_stall / 16))


def _long(case: Case) -> Json:
    return case.body(max_tokens=_LONG_REPLY)


async def _request(client: RawClient, case: Case, extras: Json) -> bytes:
    if case.transport != "websocket":
        return client.post(PATHS[case.route], _long(case) | extras)
    await client.upgrade()
    return frame(_long(case) | extras)


def _check_blame(status: int, data: bytes) -> None:
    if status >= 500:
        raise BadReply(f"status {status} for {data[:500]!r}")

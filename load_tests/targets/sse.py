"""Completions and chat completions, streamed as server-sent events."""

import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from headrace.load_tests.exchange import Exchange
from headrace.load_tests.targets.target import RequestFailed
from headrace.load_tests.targets.wire import ReportedUsage, error_message

# A frame may list a long prompt's ids, but a line without end must not fill the memory.
_LONGEST_LINE = 16 * 2**20


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass(frozen=True, slots=True)
class SseTarget:
    http: aiohttp.ClientSession
    base_url: str
    model: str
    chat: bool

    async def __call__(self, exchange: Exchange) -> None:
        body = {
            "model": self.model,
            **({"messages": exchange.messages()} if self.chat else {"prompt": exchange.prompt()}),
            "max_tokens": exchange.turn.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **exchange.turn.fields,
        }
        url = self.base_url + ("/chat/completions" if self.chat else "/completions")
        async with self.http.post(url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                message = error_message(await response.content.read(2**16))
                raise RequestFailed(f"HTTP {response.status}: {message}")
            finished, rest = False, b""
            async for data in response.content.iter_any():
                now = time.monotonic()
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line:
                        finished |= _read_line(line, now, exchange)
                if len(rest) > _LONGEST_LINE:
                    raise RequestFailed(f"a line is longer than {_LONGEST_LINE} bytes")
        if not finished:
            raise RequestFailed("the stream ended before its reply did")


def _read_line(line: bytes, now: float, exchange: Exchange) -> bool:
    """Whether it says that the reply is whole."""
    name, _, data = line.partition(b":")
    if name == b"error":  # llama.cpp's own field.
        raise RequestFailed(error_message(data))
    if name != b"data" or not (data := data.strip()):
        return False
    if data == b"[DONE]":
        return True
    chunk = _decode(data)
    if chunk.error or chunk.object == "error":
        raise RequestFailed(error_message(chunk.error or data))
    if chunk.usage:
        chunk.usage.record(exchange)
    if not chunk.choices:
        return False
    choice = chunk.choices[0]
    if choice.finish_reason in ("abort", "error"):
        raise RequestFailed(f"the server ended the reply with {choice.finish_reason!r}")
    # A chat's opening role and an empty closing chunk carry no token.
    if (delta := choice.delta) is not None:
        text = delta.content
        has_token = bool(text or delta.reasoning or delta.reasoning_content or delta.tool_calls)
    else:
        text = choice.text
        has_token = bool(text) or not choice.finish_reason
    if has_token or choice.token_ids:
        exchange.add_frame(now, text or "", len(choice.token_ids or ()))
    return bool(choice.finish_reason)

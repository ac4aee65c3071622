"""Bounds on what one client can make the server hold or wait for."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import msgspec

from headrace import Chat, InvalidRequest, SamplingParams
from headrace.api.flags import byte_size, count, seconds, seconds_or_zero
from headrace.sampler.params import MAX_CHOICES, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS

if TYPE_CHECKING:
    from headrace.chat.prompt import Prompt

MAX_BODY_BYTES = 32 * 2**20
"""A million token ids take about 7 MiB."""

MAX_SCHEMA_BYTES = 2**20
MAX_COMPLETION_CHOICES = 4096
MAX_SOCKET_RESPONSES = 1024

MAX_BACKGROUND_SECONDS = 3600.0
"""A background response that waits for credit from a client that is gone must end some day."""

FLUSH_SECONDS = 1.0
"""How long a client has to take its last bytes, once the server has given up on it."""

LISTEN_BACKLOG = 2048
"""The usual 128 makes part of a burst of new connections wait a second for a retry."""

_METAVARS: dict[object, str] = {byte_size: "SIZE", count: "N"}


def _flag(
    kind: Callable[[str], float], meaning: str, least: float = 0, most: float = math.inf
) -> dict[str, Any]:
    """Arguments for argparse."""
    ceiling = "" if most == math.inf else f", at most {most}"
    return {
        "type": partial(_within, kind, least, most),
        "metavar": _METAVARS.get(kind, "SECONDS"),
        "help": f"{meaning} (default: %(default)s{ceiling})",
    }


def _within(kind: Callable[[str], float], least: float, most: float, text: str) -> float:
    if (value := kind(text)) < least:
        raise argparse.ArgumentTypeError(f"{text} is below the least, {least}")
    if value > most:
        raise argparse.ArgumentTypeError(f"{text} is above the most, {most}")
    return value


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Each field is the flag of the same name."""

    max_body_bytes: int = field(
        default=MAX_BODY_BYTES,
        metadata=_flag(byte_size, "largest body, decompressed, or websocket message", 1),
    )
    max_json_depth: int = field(
        # Python's own recursion limit lies not far above the highest.
        default=128,
        metadata=_flag(count, "nesting of a request", 1, 256),
    )
    max_json_values: int = field(
        default=2**21,
        metadata=_flag(count, "values in a request; an object, array or key counts as 8", 1),
    )
    max_n: int = field(
        default=MAX_CHOICES, metadata=_flag(count, "choices for one prompt", 1, MAX_CHOICES)
    )
    max_choices: int = field(
        default=MAX_COMPLETION_CHOICES, metadata=_flag(count, "prompts times n in a request", 1)
    )
    max_stop_strings: int = field(
        default=MAX_STOP_STRINGS,
        metadata=_flag(count, "stop strings in a request", 0, MAX_STOP_STRINGS),
    )
    max_logprobs: int = field(
        default=MAX_TOP_LOGPROBS,
        metadata=_flag(count, "alternatives for each token", 0, MAX_TOP_LOGPROBS),
    )
    max_schema_bytes: int = field(
        default=MAX_SCHEMA_BYTES,
        metadata=_flag(byte_size, "a schema, regex, list of choices or list of tools, as JSON"),
    )
    max_connections: int = field(
        default=16384, metadata=_flag(count, "open connections, websockets included", 1)
    )
    max_sockets: int = field(default=8192, metadata=_flag(count, "open websockets"))
    max_socket_lanes: int = field(
        default=MAX_SOCKET_RESPONSES, metadata=_flag(count, "busy lanes on one websocket", 1)
    )
    max_socket_responses: int = field(
        default=MAX_SOCKET_RESPONSES,
        metadata=_flag(count, "responses running or queued on one websocket", 1),
    )
    body_seconds: float = field(
        default=120.0, metadata=_flag(seconds, "time to send a request's body")
    )
    idle_seconds: float = field(
        default=120.0, metadata=_flag(seconds, "time to send the next request's headers")
    )
    stall_seconds: float = field(
        default=300.0, metadata=_flag(seconds, "time that a client may leave its reply unread")
    )
    grace_seconds: float = field(
        # Kubernetes kills after 30, and the last events must leave before that.
        default=20.0,
        metadata=_flag(seconds_or_zero, "time that streams get to finish after a signal"),
    )

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("limits")
        for each in fields(cls):
            flag = "--" + each.name.replace("_", "-")
            group.add_argument(flag, default=each.default, **each.metadata)

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        return cls(**{each.name: getattr(flags, each.name) for each in fields(cls)})

    @property
    def max_socket_bytes(self) -> int:
        """Total size of the messages that asked for a socket's unfinished responses."""
        return 2 * self.max_body_bytes

    def check(self, prompt: "Prompt", params: SamplingParams) -> None:
        sizes = [
            ("n", params.n, self.max_n, "choices"),
            ("stop", len(params.stop_strings), self.max_stop_strings, "strings"),
            ("logprobs", params.logprobs or 0, self.max_logprobs, "alternatives"),
            ("prompt_logprobs", params.prompt_logprobs or 0, self.max_logprobs, "alternatives"),
        ]
        schemas = {
            "json_schema": params.json_schema,
            "regex": params.regex,
            "choice": params.choice,
            "tools": prompt.tools if isinstance(prompt, Chat) else None,
        }
        for param, schema in schemas.items():
            if schema:
                size = len(msgspec.json.encode(schema))
                sizes.append((param, size, self.max_schema_bytes, "bytes"))
        for param, size, limit, unit in sizes:
            if size > limit:
                raise InvalidRequest(
                    f"{param} comes to {size} {unit} but the limit is {limit}", param
                )

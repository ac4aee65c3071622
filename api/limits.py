"""Bounds on what one client can make the server hold or wait for."""

import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta

from headrace import Chat, InvalidRequest, SamplingParams
from headrace.api.flags import NonNegative, Positive, Seconds
from headrace.chat.prompt import Prompt
from headrace.checks import MAX_DEPTH, MAX_SCHEMA_SIZE
from headrace.sampler.params import MAX_CHOICES, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS

_WRAPPING_DEPTH = 28
"""Room for what a request puts around its messages and tools, whose depth the engine bounds."""

MAX_BACKGROUND_SECONDS = 3600.0
"""A background response that waits for credit from a client that is gone must end some day."""

FLUSH_SECONDS = 1.0
"""How long a client has to take its last bytes, once the server has given up on it."""

LISTEN_BACKLOG = 2048
"""The usual 128 makes part of a burst of new connections wait a second for a retry."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Each field is the flag of the same name."""

    # A million token ids take about 7 MiB.
    max_body_bytes: Positive = 32 * 2**20
    """Largest body, decompressed, or websocket message."""
    max_total_body_bytes: Positive = 2**30
    """Memory for all bodies and websocket messages together, as sent and as parsed."""
    # Python's own recursion limit lies not far above the highest.
    max_json_depth: Annotated[int, Meta(ge=1, le=256)] = MAX_DEPTH + _WRAPPING_DEPTH
    """Nesting of a request."""
    max_json_values: Positive = 2**21
    """Values in a request; an object, array or key counts as 8."""
    max_n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = MAX_CHOICES
    """Choices for one prompt."""
    max_choices: Positive = 4096
    """Prompts times n in a request."""
    max_stop_strings: Annotated[int, Meta(ge=0, le=MAX_STOP_STRINGS)] = MAX_STOP_STRINGS
    """Stop strings in a request."""
    max_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = MAX_TOP_LOGPROBS
    """Alternatives for each token."""
    max_schema_bytes: NonNegative = MAX_SCHEMA_SIZE
    """A schema, regex, list of choices or list of tools, as JSON."""
    max_connections: Positive = 16384
    """Open connections, websockets included."""
    max_sockets: NonNegative = 8192
    """Open websockets."""
    max_socket_lanes: Positive = 1024
    """Busy lanes on one websocket."""
    max_socket_responses: Positive = 1024
    """Responses running or queued on one websocket."""
    body_seconds: Seconds = 120.0
    """Time to send a request's body."""
    idle_seconds: Seconds = 120.0
    """Time to send the next request's headers."""
    stall_seconds: Seconds = 300.0
    """Time that a client may leave its reply unread."""
    # Kubernetes kills after 30, and the last events must leave before that.
    grace_seconds: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 20.0
    """Time that streams get to finish after a signal."""

    @property
    def max_socket_bytes(self) -> int:
        """Total size of the messages that asked for a socket's unfinished responses."""
        return 2 * self.max_body_bytes

    def check(self, prompt: Prompt, params: SamplingParams) -> None:
        sizes = [
            ("n", params.n, self.max_n, "choices"),
            ("stop", len(params.stop_strings), self.max_stop_strings, "strings"),
            ("logprobs", params.logprobs or 0, self.max_logprobs, "alternatives"),
            ("prompt_logprobs", params.prompt_logprobs or 0, self.max_logprobs, "alternatives"),
        ]
        schemas = {name: getattr(params, name)} if (name := params.format_field) else {}
        schemas["tools"] = prompt.tools if isinstance(prompt, Chat) else None
        for param, schema in schemas.items():
            if schema and isinstance(schema, Sized):
                size = len(msgspec.json.encode(schema))
                sizes.append((param, size, self.max_schema_bytes, "bytes"))
        for param, size, limit, unit in sizes:
            if size > limit:
                raise InvalidRequest(
                    f"{param} comes to {size} {unit} but the limit is {limit}", param
                )

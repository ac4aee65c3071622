"""Bounds on what one client can make the server hold or wait for."""

from dataclasses import dataclass

import msgspec

from headrace import Chat, InvalidRequest, SamplingParams
from headrace.api.flags import byte_size, count, flag, seconds, seconds_or_zero
from headrace.chat.prompt import Prompt
from headrace.checks import MAX_DEPTH, MAX_SCHEMA_SIZE
from headrace.sampler.params import MAX_CHOICES, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS

MAX_BODY_BYTES = 32 * 2**20
"""A million token ids take about 7 MiB."""

_WRAPPING_DEPTH = 28
"""Room for what a request puts around its messages and tools, whose depth the engine bounds."""

MAX_COMPLETION_CHOICES = 4096
MAX_SOCKET_RESPONSES = 1024

MAX_BACKGROUND_SECONDS = 3600.0
"""A background response that waits for credit from a client that is gone must end some day."""

FLUSH_SECONDS = 1.0
"""How long a client has to take its last bytes, once the server has given up on it."""

LISTEN_BACKLOG = 2048
"""The usual 128 makes part of a burst of new connections wait a second for a retry."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Each field is the flag of the same name."""

    max_body_bytes: int = flag(
        MAX_BODY_BYTES, byte_size, "largest body, decompressed, or websocket message", 1
    )
    # Python's own recursion limit lies not far above the highest.
    max_json_depth: int = flag(MAX_DEPTH + _WRAPPING_DEPTH, count, "nesting of a request", 1, 256)
    max_json_values: int = flag(
        2**21, count, "values in a request; an object, array or key counts as 8", 1
    )
    max_n: int = flag(MAX_CHOICES, count, "choices for one prompt", 1, MAX_CHOICES)
    max_choices: int = flag(MAX_COMPLETION_CHOICES, count, "prompts times n in a request", 1)
    max_stop_strings: int = flag(
        MAX_STOP_STRINGS, count, "stop strings in a request", 0, MAX_STOP_STRINGS
    )
    max_logprobs: int = flag(
        MAX_TOP_LOGPROBS, count, "alternatives for each token", 0, MAX_TOP_LOGPROBS
    )
    max_schema_bytes: int = flag(
        MAX_SCHEMA_SIZE, byte_size, "a schema, regex, list of choices or list of tools, as JSON"
    )
    max_connections: int = flag(16384, count, "open connections, websockets included", 1)
    max_sockets: int = flag(8192, count, "open websockets")
    max_socket_lanes: int = flag(MAX_SOCKET_RESPONSES, count, "busy lanes on one websocket", 1)
    max_socket_responses: int = flag(
        MAX_SOCKET_RESPONSES, count, "responses running or queued on one websocket", 1
    )
    body_seconds: float = flag(120.0, seconds, "time to send a request's body")
    idle_seconds: float = flag(120.0, seconds, "time to send the next request's headers")
    stall_seconds: float = flag(300.0, seconds, "time that a client may leave its reply unread")
    # Kubernetes kills after 30, and the last events must leave before that.
    grace_seconds: float = flag(
        20.0, seconds_or_zero, "time that streams get to finish after a signal"
    )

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

"""Bounds on what one client can make the server hold or wait for."""

MAX_BODY_BYTES = 32 * 2**20
"""An HTTP body or a websocket message. A million token ids take about 7 MiB."""

MAX_COMPLETION_CHOICES = 4096
"""Prompts times `n`, in one completion request."""

MAX_SOCKET_RESPONSES = 256
"""Responses running or queued on one socket."""

MAX_SOCKET_BYTES = 2 * MAX_BODY_BYTES
"""Total size of the messages that asked for those responses."""

MAX_BACKGROUND_SECONDS = 3600.0
"""A background response that waits for credit from a client that is gone must end some day."""

FLUSH_SECONDS = 1.0
"""How long a stopping server waits for a client to take its last events."""

LISTEN_BACKLOG = 2048
"""aiohttp's 128 makes part of a burst of new connections wait a second for a retry."""

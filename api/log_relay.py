"""A small program that turns each line of its input into a JSON log entry.

It is a process, because a thread would die with the server and lose the last words of a crash.
It imports only the standard library.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from datetime import UTC, datetime

_LINE_BYTES = 2**16


def main() -> None:
    # It ends when its input does. A signal to the server's whole group must not end it sooner.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # No longer the server's child, so it is spared when the server kills what Ray has left.
    if os.fork():
        os._exit(0)
    while line := sys.stdin.buffer.readline(_LINE_BYTES):
        # A progress bar redraws its line, and the last drawing is the one that counts.
        if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            _write({"text": text, "event": "printed", "level": "warning", "timestamp": now})


def _write(entry: dict[str, str]) -> None:
    """In one call, so that it does not mix with the server's own lines."""
    # The disk may be full for a while. Were this program to end, every print would raise.
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{json.dumps(entry)}\n".encode())


if __name__ == "__main__":
    main()

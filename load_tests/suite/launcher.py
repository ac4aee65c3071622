"""Runs `headrace` and notes its garbage collections: `launcher PAUSES_FILE ARGUMENTS...`."""

import gc
import json
import os
import signal
import sys
import threading
import time
from importlib.metadata import entry_points
from pathlib import Path


def _stop_with_parent() -> None:
    """The suite holds the other end of stdin, so even a killed suite leaves no server behind."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    pauses_file = Path(sys.argv.pop(1))
    edges: list[float] = []  # Collections never nest, so starts and ends alternate.
    gc.callbacks.append(lambda phase, info: edges.append(time.monotonic()))
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        entry_points(group="console_scripts")["headrace"].load()()
    finally:
        gc.callbacks.clear()
        pauses_file.write_text(json.dumps(list(zip(edges[::2], edges[1::2], strict=True))))

"""Runs `headrace` and notes its garbage collections: `launcher PAUSES_FILE ARGUMENTS...`.

SIGUSR1 makes it do a full collection.
"""

import gc
import json
import signal
import sys
import time
from pathlib import Path

from headrace.load_tests.launcher import run_headrace

if __name__ == "__main__":
    pauses_file = Path(sys.argv.pop(1))
    edges: list[float] = []  # Collections never nest, so starts and ends alternate.
    gc.callbacks.append(lambda phase, info: edges.append(time.monotonic()))
    signal.signal(signal.SIGUSR1, lambda *_: gc.collect())
    try:
        run_headrace()
    finally:
        gc.callbacks.clear()
        pauses_file.write_text(json.dumps(list(zip(edges[::2], edges[1::2], strict=True))))

"""Runs `headrace` as a child of a load test, which holds the other end of stdin."""

import os
import signal
import threading
from importlib.metadata import entry_points


def run_headrace() -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    entry_points(group="console_scripts")["headrace"].load()()


def _stop_with_parent() -> None:
    """Even a load test that is killed leaves no server behind."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)

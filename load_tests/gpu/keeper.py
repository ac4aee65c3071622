"""`keeper.py COMMAND...` runs the command until it ends or stdin closes, and leaves nothing of it.

The caller holds the other end of stdin, so even a caller that is killed leaves no process behind.
"""

import ctypes
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> int:
    """The command's exit status, as a shell gives it."""
    # Orphans then become our children, also those that have a session of their own, as servers do.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while (status := child.poll()) is None:
            if select.select([sys.stdin], [], [], 0.05)[0]:
                return 128 + signal.SIGKILL
        return 128 - status if status < 0 else status
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()


def _kill_descendants() -> None:
    # Again and again, since one may start another before it is killed.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))

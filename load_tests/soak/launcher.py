"""Runs `headrace`, and answers each SIGUSR1 with a line that counts its asyncio tasks."""

import asyncio
import os
import signal

from headrace.load_tests.launcher import run_headrace


def main() -> None:
    # Python runs a signal's handler on the main thread, where the server's loop is.
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"%d\n" % len(asyncio.all_tasks())))
    run_headrace()


if __name__ == "__main__":
    main()

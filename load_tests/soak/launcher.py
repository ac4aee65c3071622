"""Runs `headrace`, and answers each SIGUSR1 with a line that counts its asyncio tasks."""

import asyncio
import signal

from headrace.load_tests.launcher import run_headrace

# The server logs `ready` a few turns of its loop before the engine has started all its tasks.
_SETTLING_TURNS = 10


def main() -> None:
    # Python runs a signal's handler on the main thread, where the server's loop is.
    signal.signal(signal.SIGUSR1, lambda *_: _count_after(_SETTLING_TURNS))
    run_headrace()


def _count_after(turns: int) -> None:
    if turns:
        asyncio.get_running_loop().call_soon_threadsafe(_count_after, turns - 1)
    else:
        print(len(asyncio.all_tasks()), flush=True)


if __name__ == "__main__":
    main()

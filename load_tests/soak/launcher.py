"""Runs `headrace`, and answers each byte on stdin with a line of the engine's counts."""

import asyncio
import json
import os
import signal
import threading
from dataclasses import asdict
from importlib.metadata import entry_points

from headrace import AsyncEngine


def main() -> None:
    enter = AsyncEngine.__aenter__
    opened: list[tuple[asyncio.AbstractEventLoop, AsyncEngine]] = []

    async def enter_and_note(engine: AsyncEngine) -> AsyncEngine:
        opened.append((asyncio.get_running_loop(), engine))
        return await enter(engine)

    def answer() -> None:
        while os.read(0, 1):
            loop, engine = opened[0]
            loop.call_soon_threadsafe(_print_counts, engine)
        # The soak holds the other end of stdin, so even a killed soak leaves no server behind.
        os.kill(os.getpid(), signal.SIGTERM)

    AsyncEngine.__aenter__ = enter_and_note  # type: ignore[method-assign,assignment]
    threading.Thread(target=answer, daemon=True).start()
    entry_points(group="console_scripts")["headrace"].load()()


def _print_counts(engine: AsyncEngine) -> None:
    print(json.dumps({"engine": asdict(engine.stats()), "tasks": len(asyncio.all_tasks())}))


if __name__ == "__main__":
    main()

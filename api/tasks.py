"""Tasks that work for one client, and leave nothing to the garbage collector."""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

from anyio.abc import TaskGroup

_Arguments = TypeVarTuple("_Arguments")


def start_task(
    tasks: TaskGroup, work: Callable[[*_Arguments], Awaitable[object]], *arguments: *_Arguments
) -> None:
    """Like `tasks.start_soon`.

    anyio ties the exception of a cancelled task into a cycle, and with it every frame of the task
    and all that the client sent. Only a full collection would free those, and they are rare.
    """

    async def run() -> None:
        try:
            await work(*arguments)
        except CancelledError:
            tasks.cancel_scope.cancel()  # As anyio would.

    tasks.start_soon(run)

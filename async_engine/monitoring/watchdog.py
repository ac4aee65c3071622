"""Fails the engine when the device is stuck."""

import anyio

from headrace.scheduling.in_flight import StepsInFlight

_WATCHES_PER_TIMEOUT = 8


async def watch(steps: StepsInFlight, timeout: float) -> None:
    """Counts its own turns and not the clock: a blocked loop or paused process is no alarm."""
    watched, turns = -1, 0
    while turns < _WATCHES_PER_TIMEOUT:
        await anyio.sleep(timeout / _WATCHES_PER_TIMEOUT)
        if steps.planned > steps.committed:
            turns = turns + 1 if watched == steps.committed else 0
            watched = steps.committed
    raise TimeoutError(
        f"a step has not landed within step_timeout, {timeout:g} s: "
        "the device is stuck, or too slow for that limit"
    )

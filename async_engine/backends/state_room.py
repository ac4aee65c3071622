"""How many recurrent states a device keeps: one for each slot, and a pool of snapshots."""

from typing import NamedTuple

from headrace.options import EngineOptions


class StateRoom(NamedTuple):
    slots: int
    snapshots: int | None
    bytes: int


def state_room(
    options: EngineOptions, state_bytes: int, available: int, default_slots: int
) -> StateRoom:
    """`state_bytes` is one sequence's state, and 0 for a model that has none."""
    if not state_bytes:
        return StateRoom(options.max_running or default_slots, None, 0)
    states = available // 8 // state_bytes
    slots = options.max_running or max(1, min(default_slots, states))
    snapshots = min(4 * slots, states)
    return StateRoom(slots, snapshots, (slots + snapshots) * state_bytes)

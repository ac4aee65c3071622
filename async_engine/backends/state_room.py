"""How many recurrent states a device keeps: one for each slot, and a pool of snapshots."""

from typing import NamedTuple

from headrace.errors import LoadError
from headrace.options import EngineOptions

# By default, slots and snapshots together leave over half of the memory to the KV cache.
_SLOTS_SHARE = 1 / 6
_SNAPSHOTS_SHARE = 1 / 3
# A running sequence has one for its prompt and two for its reply, and idle conversations need some.
_SNAPSHOTS_PER_SLOT = 4
_SNAPSHOTS_FOR_FEW_SLOTS = 64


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
    # A default gives way to the sizes that were asked for.
    unclaimed = available - (options.kv_cache_bytes or 0) - (options.state_cache_bytes or 0)
    affordable = int(unclaimed * _SLOTS_SHARE) // state_bytes
    slots = options.max_running or max(1, min(default_slots, affordable))
    _check_slots_fit(slots, state_bytes, available)

    live_bytes = slots * state_bytes
    if (asked := options.state_cache_bytes) is None:
        affordable = int(max(0, unclaimed - live_bytes) * _SNAPSHOTS_SHARE) // state_bytes
        snapshots = min(max(_SNAPSHOTS_PER_SLOT * slots, _SNAPSHOTS_FOR_FEW_SLOTS), affordable)
    elif asked == 0 or state_bytes <= asked <= available - live_bytes:
        snapshots = asked // state_bytes
    else:
        raise LoadError(
            f"state_cache_bytes, the state cache size, is {asked:,}: set it to 0, or between one "
            f"snapshot ({state_bytes:,}) and the memory available ({available - live_bytes:,})"
        )
    return StateRoom(slots, snapshots, live_bytes + snapshots * state_bytes)


def _check_slots_fit(slots: int, state_bytes: int, available: int) -> None:
    if slots > (most := available // state_bytes):
        advice = f"lower it to {most} or less" if most > 0 else "use a smaller model"
        raise LoadError(
            f"max_running is {slots}, but each running sequence needs {state_bytes:,} bytes for "
            f"its recurrent state and {max(0, available):,} are available: {advice}"
        )

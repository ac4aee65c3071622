import pytest

from headrace import LoadError
from headrace.backends import host
from headrace.backends.state_room import state_room
from headrace.options import EngineOptions

MIB, GIB = 1 << 20, 1 << 30


def test_a_model_without_state_takes_no_room():
    assert state_room(EngineOptions(state_cache_bytes=GIB), 0, MIB, 128) == (128, None, 0)
    assert state_room(EngineOptions(max_running=3), 0, MIB, 128) == (3, None, 0)


@pytest.mark.parametrize(
    ("options", "state", "slots", "snapshots"),
    [
        pytest.param({}, MIB // 10, 128, 512, id="small states"),
        pytest.param({}, 150 * MIB, 27, 45, id="large states"),
        pytest.param({}, 20 * GIB, 1, 0, id="room for one"),
        pytest.param({"max_running": 1}, MIB, 1, 64, id="one slot serves many conversations"),
        pytest.param({"max_running": 150}, 150 * MIB, 150, 4, id="many slots"),
        pytest.param({"kv_cache_bytes": 21 * GIB}, 150 * MIB, 3, 5, id="a large KV cache"),
        pytest.param({"state_cache_bytes": 0}, MIB, 128, 0, id="no snapshots"),
        pytest.param({"state_cache_bytes": 21 * GIB}, 150 * MIB, 3, 143, id="many snapshots"),
    ],
)
def test_slots_and_snapshots_follow_the_memory(options, state, slots, snapshots):
    room = state_room(EngineOptions(**options), state, 24 * GIB, 128)
    assert room == (slots, snapshots, (slots + snapshots) * state)


@pytest.mark.parametrize(
    ("options", "state", "message"),
    [
        ({"max_running": 11}, 100, "max_running is 11, .* 100 bytes .* 1,000 .* lower it to 10 "),
        ({}, 1001, "use a smaller model"),
        ({"state_cache_bytes": 99}, 100, r"state_cache_bytes.* is 99: .* one snapshot \(100\)"),
        ({"state_cache_bytes": 801, "max_running": 2}, 100, r"is 801: .* available \(800\)"),
    ],
)
def test_states_that_cannot_fit_are_refused(options, state, message):
    with pytest.raises(LoadError, match=message):
        state_room(EngineOptions(**options), state, 1000, 128)


def test_the_kv_cache_gets_its_share_of_what_the_states_leave(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 4 * GIB)
    options = EngineOptions(max_running=8, state_cache_bytes=GIB)
    capacity = host.host_capacity(options, MIB, 16, state_bytes=128 * MIB)
    assert (capacity.blocks, capacity.slots, capacity.snapshots) == (512, 8, 8)

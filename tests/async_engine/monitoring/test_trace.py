import json

import pytest

from headrace import AsyncEngine, LoadError, SamplingParams

pytestmark = pytest.mark.anyio


async def test_trace_has_every_step_on_every_track_in_causal_order(tiny_llama, tmp_path):
    path = tmp_path / "trace.json"
    async with AsyncEngine(tiny_llama, device="cpu", trace=str(path)) as engine:
        await engine.generate([5, 6, 7], SamplingParams(max_tokens=4, ignore_eos=True))

    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    slices = {(tracks[e["tid"]], e["name"]): e for e in events if e["ph"] == "X"}
    for step in range(4):
        order = ("schedule", "forward", "device", "output")
        starts = [slices[track, f"step {step}"]["ts"] for track in order]
        assert starts == sorted(starts)
        assert slices["sample", f"step {step}"]["dur"] > 0
    assert [slices["device", f"step {n}"]["args"]["tokens"] for n in range(4)] == [3, 1, 1, 1]


async def test_trace_that_cannot_be_written_is_refused_before_loading(tmp_path):
    with pytest.raises(LoadError, match="cannot write the trace"):
        await AsyncEngine("no such model", trace=str(tmp_path / "no" / "file")).__aenter__()

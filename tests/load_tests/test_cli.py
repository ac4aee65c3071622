import json
import signal
import sys

import anyio
import pytest
from aiohttp import web

from headrace.load_tests.cli import bench, main
from headrace.load_tests.flags import parse_flags
from tests.load_tests.mocks import WHOLE_REPLY, mock_server, replying

pytestmark = pytest.mark.anyio

# The exit code passes through only if torch was never imported.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import headrace.load_tests.__main__"


async def test_ctrl_c_still_reports_and_a_url_needs_no_torch(tmp_path):
    requests, stalled = [], anyio.Event()

    async def handler(request):
        requests.append(request)
        if len(requests) > 2:
            stalled.set()
            await anyio.sleep_forever()
        return web.Response(body=WHOLE_REPLY)

    async with mock_server(handler) as url:
        flags = [url, "--concurrency", "1", "--json", tmp_path / "out.json"]
        async with await anyio.open_process([sys.executable, "-c", WITHOUT_TORCH, *flags]) as child:
            with anyio.fail_after(60):
                await stalled.wait()
            child.send_signal(signal.SIGINT)
            table = b"".join([data async for data in child.stdout]).decode()

    assert child.returncode == 130
    assert "2 completed, 0 failed, 1 unfinished" in table
    assert json.loads((tmp_path / "out.json").read_text())["cut_short"]


async def test_failures_are_printed_and_set_the_exit_code(capsys, tmp_path):
    async with mock_server(replying(b"busy", 503)) as url:
        flags = [url, "--conversations", "3", "--plot", str(tmp_path / "run.svg")]
        assert await bench(parse_flags(flags)) == 1
    assert "3 failed: HTTP 503: busy" in capsys.readouterr().out
    assert "failed or unfinished" in (tmp_path / "run.svg").read_text()


async def test_a_sweep_reports_its_probes_as_json_and_a_plot(tmp_path):
    served = []

    async def tiring(request):
        served.append(request)
        return web.Response(body=WHOLE_REPLY, status=200 if len(served) <= 10 else 503)

    async with mock_server(tiring) as url:
        flags = [url, "--sweep", "--rate", "500", "--probe-seconds", "0.001", "--max-total", "1e6"]
        flags += ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "sweep.svg")]
        assert await bench(parse_flags(flags)) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert [round(probe["rate"]) for probe in report["probes"]] == [500, 1000, 707, 595, 545]
    assert report["highest_rate"] == 500
    assert "highest rate" in (tmp_path / "sweep.svg").read_text()


async def test_an_engine_runs_in_process(tiny_llama, tmp_path):
    flags = ["--engine", str(tiny_llama), "--engine-options", '{"device": "fake:1"}']
    flags += ["--conversations", "3", "--turns", "2", "--prompt-tokens", "8", "--api", "chat"]
    flags += ["--output-tokens", "5", "--json", str(tmp_path / "out.json")]
    assert await bench(parse_flags(flags)) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["completed"], report["output_tokens"]) == (6, 30)
    assert report["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep"], "--sweep needs a limit"),
        (["--rate", "inf"], "not a number above 0"),
        (["--plot", "run.png"], "pip install 'headrace[bench]'"),
        (["--json", "missing/out.json"], "cannot write missing/out.json"),
        (["--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--extra", '{"heat": 1}'], "--extra has 'heat'"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit, match="2"):
        main(["--engine", str(tmp_path), *flags])
    assert message in capsys.readouterr().err

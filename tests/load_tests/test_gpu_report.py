"""How the GPU report keeps its time and its results. Its rows here are small scripts."""

import os
import re
import runpy
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from headrace.load_tests.gpu import plan, timetable
from headrace.load_tests.gpu.findings import NO_GPU, allow_cut, may_be_cut, read_findings
from headrace.load_tests.gpu.plan import chosen_rows, command_of
from headrace.load_tests.gpu.report import ARCHIVE, PARTIAL, SUMMARY, GpuReport, RowRecord
from headrace.load_tests.gpu.timetable import Timetable, time_limit
from tests.support import card_run
from tests.support.manual import ROOT

FINDS = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
(folder / "draft").write_text(json.dumps([{"measure": "speed", "result": "7 | 8"}]))
(folder / "draft").replace(folder / "findings.json")
"""
# Its sleeper is an orphan with a session of its own, which no signal to a group or a tree reaches.
HANGS = f"""{FINDS}
import os, time
if not os.fork():
    os.setsid()
    if sleeper := os.fork():
        (folder / "draft").write_text(f"{{sleeper}} {{os.getppid()}}")
        (folder / "draft").replace(folder / "pids")
        os._exit(0)
time.sleep(200)
"""
SCRIPTS = {
    "fine": FINDS,
    "hangs": HANGS,
    "raises": f"{FINDS}\nraise ValueError('a wrong size')",
    "crashes": "import os; os.kill(os.getpid(), 9)",
    "no-gpu": f"raise SystemExit({NO_GPU})",
    "floods": "import os; print('first'); print(os.urandom(10 << 20).hex()); print('last')",
}


def run_rows(folder, names, seconds_left=1000):
    (folder / "out").mkdir()
    rows = [RowRecord(name, folder / name) for name in names]
    Timetable(
        GpuReport(folder / "out", rows, is_rehearsal=False),
        dict.fromkeys(names, 500),
        lambda name, own, limit: [sys.executable, "-S", "-c", SCRIPTS[name], str(own)],
        timetable.time.monotonic() + seconds_left,
    ).run(lambda row: None)
    return {row.name: row.status for row in rows}


def archived(folder):
    with tarfile.open(folder / ARCHIVE) as archive:
        return {
            entry.name.removeprefix("gpu-report/"): archive.extractfile(entry).read().decode()
            for entry in archive
        }


def living(folder):
    return [
        pid for pid in map(int, (folder / "pids").read_text().split()) if psutil.pid_exists(pid)
    ]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


@pytest.fixture
def hanging_takes(monkeypatch, tmp_path):
    """The clock stands still, but for a jump once the row `hangs` has started its sleeper."""

    def set_jump(seconds):
        clock = SimpleNamespace(monotonic=lambda: seconds * (tmp_path / "hangs/pids").exists())
        monkeypatch.setattr(timetable, "time", clock)

    return set_jump


def test_a_row_that_fails_or_hangs_loses_nothing_else(tmp_path, hanging_takes):
    hanging_takes(501)

    statuses = run_rows(tmp_path, ["raises", "crashes", "hangs", "fine"])

    assert statuses == {
        "raises": "failed with status 1",
        "crashes": "failed with status 137",
        "hangs": "timed out",
        "fine": "done",
    }
    assert living(tmp_path / "hangs") == []
    summary, files = (tmp_path / "out" / SUMMARY).read_text(), archived(tmp_path / "out")
    for row in ("raises", "hangs", "fine"):
        assert rf"| {row} | speed | 7 \| 8 |  |" in summary
    assert "    ValueError: a wrong size\n" in summary
    assert summary.endswith("Not done: raises crashes hangs\n")
    assert "REHEARSAL" not in summary
    assert files[SUMMARY] == summary
    assert files["raises/output.log"].startswith("Traceback")
    assert sorted(os.listdir(tmp_path / "out")) == [ARCHIVE, SUMMARY]


def test_the_deadline_cuts_a_row_short_of_its_own_limit_and_names_the_rest(tmp_path, hanging_takes):
    hanging_takes(100 - timetable.CLOSING_SECONDS)

    statuses = run_rows(tmp_path, ["hangs", "fine"], seconds_left=100)

    assert statuses == {"hangs": "timed out", "fine": "skipped: no time was left"}
    assert "| fine | skipped: no time was left | 0 |" in (tmp_path / "out" / SUMMARY).read_text()


@pytest.mark.parametrize(
    ("wanted", "left", "limit"), [([60, 600], 100, 60), ([60, 600], 20, 20), ([60, 40], 500, 300)]
)
def test_a_row_gets_its_seconds_or_what_is_left_or_a_share_of_spare_time(wanted, left, limit):
    assert time_limit(wanted, left) == limit


@pytest.mark.parametrize(
    ("allowed", "status", "exit_status"), [(True, PARTIAL, 0), (False, "timed out", 1)]
)
def test_a_row_that_allows_a_cut_is_partial_and_no_failure(
    tmp_path, monkeypatch, allowed, status, exit_status
):
    def command(row, folder, seconds, **_):
        allow_cut(folder, True)
        allow_cut(folder, allowed)
        return [sys.executable, "-S", "-c", "import time; time.sleep(200)"]

    monkeypatch.setattr(plan, "command_of", command)
    monkeypatch.setattr(plan, "chosen_rows", lambda *_: ["tests"])
    monkeypatch.setattr(timetable, "time_limit", lambda *_: 0)
    monkeypatch.setattr(sys, "argv", ["gpu", "--report", str(tmp_path)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("headrace.load_tests.gpu", run_name="__main__")

    assert stopped.value.code == exit_status
    assert f"| tests | {status} |" in (tmp_path / SUMMARY).read_text()


def test_tests_may_be_cut_only_after_a_pass_and_before_any_failure(tmp_path):
    tally, allowed = card_run.Tally(tmp_path), []
    tally.pytest_runtest_logstart("test_hangs")
    for outcome in ("skipped", "passed", "failed", "passed"):
        name = f"test_{len(allowed)}"
        tally.pytest_runtest_logstart(name)
        tally.pytest_runtest_logreport(pytest.TestReport(name, (), {}, outcome, None, "call"))
        tally.pytest_runtest_logfinish(name)
        allowed.append(may_be_cut(tmp_path))

    assert allowed == [False, True, False, False]
    assert [each.measure for each in read_findings(tmp_path)] == ["tests", "test_2", "test_hangs"]


@pytest.mark.families
def test_selecting_no_test_that_needs_the_whole_card_is_no_failure(tmp_path):
    (tmp_path / "test_shared.py").write_text("def test_passes(): pass\n")
    arguments = [str(tmp_path)]
    command = command_of("tests-alone", tmp_path, 100, pytest_arguments=arguments, rehearse=True)

    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def test_no_row_follows_one_that_finds_no_gpu(tmp_path):
    assert run_rows(tmp_path, ["no-gpu", "fine"])["fine"] == "skipped: there is no GPU"


def test_a_log_that_runs_away_keeps_its_ends(tmp_path):
    run_rows(tmp_path, ["floods"])

    lines = archived(tmp_path / "out")["floods/output.log"].splitlines()
    assert (lines[0], lines[-1]) == ("first", "last")
    assert (tmp_path / "out" / ARCHIVE).stat().st_size < 4 << 20


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_the_results_so_far_and_no_process(tmp_path, name):
    program = f"""
import runpy, signal, sys
from headrace.load_tests.gpu import plan
signal.signal(signal.SIGINT, signal.default_int_handler)
plan.command_of = lambda *_, **__: [sys.executable, "-c", {HANGS!r}, _[1]]
runpy.run_module("headrace.load_tests.gpu", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "--rows", "solo", "--report", tmp_path / "out"]
    summary = tmp_path / "out" / SUMMARY
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(tmp_path)}, start_new_session=True
    ) as report:
        try:
            wait_until(lambda: list(tmp_path.glob("*/*/pids")) and "speed" in summary.read_text())
            [pids] = tmp_path.glob("*/*/pids")
            (tmp_path / "pids").write_text(pids.read_text())
            assert len(living(tmp_path)) == 2
        finally:
            os.killpg(report.pid, getattr(signal, name))

    assert report.returncode
    assert "| machine | speed |" in summary.read_text()
    if name == "SIGKILL":
        wait_until(lambda: not living(tmp_path))
    else:
        assert living(tmp_path) == []
        assert f"| solo | skipped: stopped by {name} |" in archived(tmp_path / "out")[SUMMARY]


def test_the_minutes_count_from_the_given_moment_and_a_rehearsal_says_what_it_is(tmp_path):
    flags = f"--rehearse --minutes 9 --since {time.time() - 530:.0f} --report {tmp_path}".split()
    command = [sys.executable, "-m", "headrace.load_tests.gpu", *flags]

    assert subprocess.run(command, capture_output=True).returncode == 1
    summary = (tmp_path / SUMMARY).read_text()
    assert summary.startswith("# GPU report: a REHEARSAL\n")
    assert summary.count("skipped: no time was left") == len(chosen_rows([], False))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--rows crowds", "invalid choice: 'crowds'"),
        ("--rows tests", "the row tests needs --pytest"),
        ("--minutes nan", "--minutes is nan"),
        ("--report /dev/null/report", "cannot write the report to /dev/null/report"),
    ],
)
def test_bad_flags_are_refused_before_any_row_runs(monkeypatch, capsys, flags, complaint):
    monkeypatch.setattr(sys, "argv", ["gpu", *flags.split()])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("headrace.load_tests.gpu", run_name="__main__")

    assert complaint in capsys.readouterr().err + str(stopped.value)


def test_tests_come_before_the_benchmark_and_the_sweep_runs_only_when_named():
    usual = chosen_rows([], True)
    assert usual[:3] == ["machine", "tests", "crowd"]
    assert [row for row in usual if row not in chosen_rows([], False)] == ["tests", "tests-alone"]
    assert chosen_rows(["tiles", "machine", "solo", "tiles"], True) == ["machine", "tiles", "solo"]
    assert "tiles" not in usual


def test_every_function_gets_a_case_before_any_gets_a_second():
    [early] = card_run.COMPILE_FOR_THE_BENCHMARK
    names = "a[1]", "a[2]", "a[3]", "b", "c[1]", "c[2]", f"{early}[1]", f"{early}[2]"

    ordered = card_run.in_telling_order([SimpleNamespace(nodeid=name) for name in names])

    expected = f"{early}[1]", "a[1]", f"{early}[2]", "b", "c[1]", "a[2]", "c[2]", "a[3]"
    assert tuple(item.nodeid for item in ordered) == expected


def test_the_tests_that_the_plugin_names_exist():
    paths = [
        *ROOT.glob("tests/async_engine/backends/cuda/*.py"),
        *Path(__file__).parent.glob("*.py"),
    ]
    ids = [
        f"{path.name}::{name}[8b]"
        for path in paths
        for name in re.findall(r"def (test_\w+)", path.read_text())
    ]

    for pattern in (*card_run.NEED_THE_WHOLE_CARD, *card_run.COMPILE_FOR_THE_BENCHMARK):
        assert any(re.search(pattern, each) for each in ids), pattern


@pytest.mark.families
@pytest.mark.parametrize(
    ("row", "counts", "named"),
    [
        ("tests", "1 passed, 2 failed, 1 skipped, 0 not run", ["test_crashes", "test_fails"]),
        ("tests-alone", "1 passed, 0 failed, 0 skipped, 1 not run", ["test_is_cut_off"]),
    ],
)
def test_outcomes_outlast_a_process_that_dies(tmp_path, row, counts, named):
    (tmp_path / "test_shared.py").write_text(
        "import os, pytest\n"
        "def test_passes(): pass\n"
        "def test_fails(): raise ValueError('a wrong size')\n"
        "def test_crashes(): os._exit(1)\n"
        "def test_skips(): pytest.skip()\n"
    )
    (tmp_path / "test_large_tensors.py").write_text(
        "import os\ndef test_passes(): pass\ndef test_is_cut_off(): os._exit(1)\n"
    )
    command = command_of(row, tmp_path, 100, pytest_arguments=[str(tmp_path)], rehearse=True)

    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 1
    tally, *others = read_findings(tmp_path)
    assert tally.result == counts
    assert sorted(each.measure.partition("::")[2] for each in others) == named
    if row == "tests":
        assert "ValueError: a wrong size" in (tmp_path / "failures.log").read_text()

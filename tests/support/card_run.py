"""A pytest plugin for the GPU report. Many processes share the card, and may be killed at any time.

So results are written as they come, and every test function gets a turn early.
"""

import gc
import importlib.util
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from headrace.load_tests.gpu.findings import Finding, allow_cut, write_findings

# Patterns of test ids. These measure the card's free memory, or take much of it.
NEED_THE_WHOLE_CARD = (
    r"test_on_card\.py::\w*memory",
    r"test_large_tensors\.py",
    r"test_no_step_synchronises\[8b",
)
COMPILE_FOR_THE_BENCHMARK = ("test_the_benchmarks_kernels_run_at_their_real_widths",)
_REHEARSED_TESTS = 6
_MOST_WORKERS = 12
_WORKER_BYTES = 6 << 30
# What a worker is told is free. The rest of its share is for its weights.
_WORKER_FREE_BYTES = 4 << 30
_NAMED_FAILURES = 8


def pytest_addoption(parser):
    parser.addoption("--row-folder", help="where the results go")
    parser.addoption("--alone", action="store_true", help="run the tests that need the whole card")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config):
    option = config.option
    option.tbstyle, option.continue_on_collection_errors = "short", True
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Tally(Path(option.row_folder)))
        if not option.alone and importlib.util.find_spec("xdist"):
            # Compiling takes most of the time, and that is work for the processor.
            option.numprocesses, option.maxschedchunk = _workers(), 1
            os.environ.setdefault("OMP_NUM_THREADS", "2")
    status = yield
    # The caller may have selected only tests that share the card.
    return 0 if option.alone and status == pytest.ExitCode.NO_TESTS_COLLECTED else status


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    chosen = [item for item in items if _is_in(NEED_THE_WHOLE_CARD, item) == config.option.alone]
    items[:] = in_telling_order(chosen)[: None if _card() else _REHEARSED_TESTS]


def in_telling_order(items):
    """The first case of every function, then the second of each, and so on."""
    seen, ranks = Counter(), {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        ranks[item.nodeid], seen[function] = seen[function], seen[function] + 1
    early = [item for item in items if _is_in(COMPILE_FOR_THE_BENCHMARK, item)]
    ordered = sorted((item for item in items if item not in early), key=lambda i: ranks[i.nodeid])
    for index, item in enumerate(early):
        ordered.insert(2 * index, item)  # A worker starts with two neighbours.
    return ordered


@pytest.fixture(autouse=True)
def share_of_the_card(request, monkeypatch):
    if not (card := _card()) or not hasattr(request.config, "workerinput"):
        yield
        return
    from headrace.backends.cuda.gpu import Gpu

    free_bytes = Gpu.free_bytes
    monkeypatch.setattr(Gpu, "free_bytes", lambda gpu: min(free_bytes(gpu), _WORKER_FREE_BYTES))
    yield
    try:
        card.synchronize()
    except RuntimeError:
        # After a bad access, every later call in this process fails too. xdist starts another.
        os._exit(1)
    if card.memory_reserved() > 1 << 30:
        gc.collect()
        card.empty_cache()


class Tally:
    def __init__(self, folder):
        self._folder, self._total, self._outcomes, self._failures = folder, 0, {}, {}
        self._running = {}

    def pytest_collection_finish(self, session):
        self._total = len(session.items)
        self._write()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._total = len(ids)
        self._write()

    def pytest_collectreport(self, report):
        if report.failed:
            self._note_failure(report)
            self._write()

    def pytest_runtest_logstart(self, nodeid):
        self._append("outcomes.log", f"started {nodeid}")
        self._running[nodeid] = None
        self._write()

    def pytest_runtest_logfinish(self, nodeid):
        self._running.pop(nodeid, None)
        self._write()

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        self._outcomes[report.nodeid] = report.outcome
        self._append("outcomes.log", f"{report.outcome} {report.nodeid} {report.duration:.1f} s")
        if report.failed:
            self._note_failure(report)
            self._running.pop(report.nodeid, None)  # One that ended its process never finishes.
        self._write()

    def _note_failure(self, report):
        text = report.longreprtext
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message.partition("\n")[0] if crash else text.strip().rpartition("\n")[2]
        self._failures.setdefault(report.nodeid, cause)
        self._append("failures.log", f"==== {report.nodeid}\n{text}\n")

    def _append(self, name, line):
        with (self._folder / name).open("a") as file:
            print(line, file=file)

    def _write(self):
        counts = Counter(self._outcomes.values())
        counts["not run"] = self._total - len(self._outcomes)
        kinds = "passed", "failed", "skipped", "not run"
        findings = [Finding("tests", ", ".join(f"{counts[kind]} {kind}" for kind in kinds))]
        for nodeid, cause in list(self._failures.items())[:_NAMED_FAILURES]:
            findings.append(Finding(_short(nodeid), f"failed: {cause[:120]}"))
        # A test that hangs would otherwise pass for one that the time limit cut short.
        if oldest := next(iter(self._running), None):
            findings.append(Finding(_short(oldest), "had run longest of those that did not end"))
        write_findings(self._folder, findings)
        allow_cut(self._folder, counts["passed"] > 0 and not self._failures)


def _short(nodeid):
    return nodeid.rpartition("/")[2][:120]


def _is_in(patterns, item):
    return any(re.search(pattern, item.nodeid) for pattern in patterns)


def _card():
    import torch

    return torch.cuda if torch.cuda.is_available() else None


def _workers():
    room = card.mem_get_info()[0] // _WORKER_BYTES if (card := _card()) else 2
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)), room))

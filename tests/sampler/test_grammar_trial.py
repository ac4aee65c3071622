"""The helper process is killed or stopped at each moment of a trial."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from headrace import SamplingParams
from headrace.sampler import fork_server
from headrace.sampler.grammar import GrammarTooCostly, source_of
from headrace.sampler.grammar_trial import GuardedCompiler
from tests.support.grammars import COMPILER_ARGUMENTS

SLOW = {"json_schema": {"oneOf": [{"const": f"p{number}"} for number in range(20_000)]}}
BOTH_SIGNALS = pytest.mark.parametrize(
    "sent", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"]
)


@pytest.fixture(scope="module")
def compiler():
    compiler = GuardedCompiler(*COMPILER_ARGUMENTS, max_characters=1 << 20, max_cpu_seconds=0.1)
    yield compiler
    compiler.close()


@pytest.fixture
def sabotage(monkeypatch):
    """Signals a process just before its caller waits for it. Returns the processes it hit."""
    monkeypatch.setattr(fork_server, "_LOOK_SECONDS", 0.04)
    receive = fork_server._receive

    def sabotage(victim, sent, times=1):
        hit, forks = [], set()

        def strike(pid):
            if len(hit) < times:
                hit.append(psutil.Process(pid))
                os.kill(pid, sent)

        def receiving(connection, pid):
            if pid in forks:
                return receive(connection, pid)
            if victim == "helper":
                strike(pid)
            forks.add(fork := receive(connection, pid))
            if victim != "helper":
                strike(fork if victim == "fork" else pid)
            return fork

        monkeypatch.setattr(fork_server, "_receive", receiving)
        return hit

    return sabotage


def attempt(compiler, **fields):
    return compiler.compile("format", source_of(SamplingParams(**fields)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@BOTH_SIGNALS
@pytest.mark.parametrize("victim", ["fork", "helper in a trial", "helper"])
def test_the_grammar_is_tried_again(compiler, sabotage, victim, sent):
    # The second helper of the last case is hit while it starts.
    times = 2 if victim == "helper" else 1
    hit = sabotage(victim, sent, times)
    # Longer than a socket's buffer, so that sending it to a stopped fork blocks.
    assert attempt(compiler, json_schema={"const": f"{victim} {sent}", "title": "x" * 500_000})
    assert len(hit) == times
    assert all(map(has_ended, hit))


def test_a_costly_grammar_is_still_refused_and_tried_no_further(compiler, sabotage, monkeypatch):
    sabotage("fork", signal.SIGKILL)
    runs, run = [], fork_server.ForkServer.run
    monkeypatch.setattr(fork_server.ForkServer, "run", lambda *a: runs.append(a) or run(*a))
    for _ in range(2):
        with pytest.raises(GrammarTooCostly, match=r"takes over 0\.1 s"):
            attempt(compiler, **SLOW)
    assert len(runs) == 2


@pytest.mark.parametrize(
    ("victim", "error", "message"),
    [("fork", GrammarTooCostly, "killed 3 times"), ("helper", OSError, "failed 3 times: it ended")],
)
def test_attempts_end_and_the_failure_is_not_remembered(compiler, sabotage, victim, error, message):
    hit = sabotage(victim, signal.SIGKILL, times=3)
    with pytest.raises(error, match=message):
        attempt(compiler, regex=victim)
    assert len(hit) == 3
    assert attempt(compiler, regex=victim)


def test_requests_that_come_at_once_share_one_trial(compiler, monkeypatch):
    runs, run = [], fork_server.ForkServer.run
    monkeypatch.setattr(fork_server.ForkServer, "run", lambda *a: runs.append(a) or run(*a))
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: attempt(compiler, regex="at once"), range(8)))
    assert len(runs) == 1


def test_a_slow_process_is_not_taken_for_a_hung_one(monkeypatch):
    looks = iter(range(100))
    monkeypatch.setattr(fork_server, "_cpu_seconds", lambda _: next(looks) // 5)

    def call():
        if looks.__length_hint__():
            raise TimeoutError
        return "done"

    assert fork_server._while_working(0, call) == "done"

"""Tries each grammar in a process that can be killed, before this one compiles it.

llguidance cannot be interrupted, some grammars cost it the square of their size, and a long
chain of `$ref`s overflows its stack. A helper process holds the tokenizer and forks for each trial,
which costs about ten milliseconds.
"""

import contextlib
import hashlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Collection

import psutil

from headrace.checks import json_text
from headrace.errors import InvalidRequest
from headrace.sampler.grammar import Grammar, GrammarCompiler, GrammarSource

_MAX_MEMORY_BYTES = 1 << 30
# Less than any thread that compiles or masks has, so what passes here has room to spare there.
_STACK_BYTES = 1 << 20
# Clients send the same few schemas again and again.
_REMEMBERED = 1024
_SECONDS_AT_FULL_PRIORITY = 0.2
_STARTED, _FINISHED = b"s", b"f"


class GrammarTooCostly(Exception):
    """Not an `InvalidRequest`, which callers answer by trying the parts one by one."""

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"{param} is too costly to enforce: {reason}")
        self.param = param


class GuardedCompiler(GrammarCompiler):
    def __init__(
        self,
        tokenizer_json: str,
        vocab_size: int,
        eos_token_ids: Collection[int],
        *,
        max_characters: int,
        max_cpu_seconds: float,
    ) -> None:
        self._max_characters, self._max_cpu_seconds = max_characters, max_cpu_seconds
        super().__init__(tokenizer_json, vocab_size, eos_token_ids)
        self._arguments = tokenizer_json, vocab_size, sorted(eos_token_ids)
        self._passed: deque[bytes] = deque(maxlen=_REMEMBERED)
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False

    def compile(self, param: str, whole: GrammarSource, *parts: GrammarSource) -> Grammar:
        text = json_text(param, [whole, *parts])
        if len(text) > self._max_characters:
            size = f"it is {len(text)} characters long, and the limit is {self._max_characters}"
            raise GrammarTooCostly(param, size)
        digest = hashlib.blake2b(text.encode()).digest()
        if digest not in self._passed:
            self._judge(param, self._try(text))
            self._passed.append(digest)
        return super().compile(param, whole, *parts)

    def _judge(self, param: str, outcome: bytes) -> None:
        if not outcome:
            raise OSError("the process that tries grammars did not start")
        if outcome != _STARTED + _FINISHED:
            limits = f"over {self._max_cpu_seconds:g} s, or too much memory or depth"
            raise GrammarTooCostly(param, f"compiling it takes {limits}")

    def close(self) -> None:
        """Ends the trials under way too. This blocks."""
        with self._lock:
            self._closed = True
            self._stop_helper()

    def _try(self, text: str) -> bytes:
        ours, theirs = socket.socketpair()
        with ours:
            ours.settimeout(None)  # The application may have set a default.
            with theirs, self._lock:
                socket.send_fds(self._control(), [b"."], [theirs.fileno()])
            ours.sendall(f"{self._max_cpu_seconds} {text}".encode())
            ours.shutdown(socket.SHUT_WR)
            return ours.recv(1) + ours.recv(1)

    def _control(self) -> socket.socket:
        """The helper starts at first use, so an engine without grammars pays nothing for it."""
        if self._closed:
            raise OSError("the grammar compiler is closed")
        if self._helper and self._helper[0].poll() is None:
            return self._helper[1]
        self._stop_helper()
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Its own group, out of reach of the terminal's Ctrl-C, and ended as one.
                start_new_session=True,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )
        self._helper = process, control
        assert process.stdin
        with process.stdin:
            process.stdin.write(json.dumps(self._arguments).encode())
        return control

    def _stop_helper(self) -> None:
        if self._helper:
            (process, control), self._helper = self._helper, None
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            control.close()
            process.wait()


def _serve(control: socket.socket) -> None:
    """Returns when the engine's process is gone, however it went."""
    compiler = GrammarCompiler(*json.load(sys.stdin.buffer))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the trials.
    control.settimeout(None)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    _trial(compiler, connection)
                finally:
                    os._exit(0)


def _trial(compiler: GrammarCompiler, connection: socket.socket) -> None:
    connection.settimeout(None)
    seconds, _, text = connection.makefile("rb").read().partition(b" ")
    # A long trial gives way to running streams. A short one would starve behind them.
    lower = os.PRIO_PROCESS, os.getpid(), 10
    threading.Timer(_SECONDS_AT_FULL_PRIORITY, os.setpriority, lower).start()
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + _MAX_MEMORY_BYTES),
    ):
        with contextlib.suppress(ValueError, OSError):  # Already lower, or not on this system.
            resource.setrlimit(kind, (limit, limit))
    connection.sendall(_STARTED)
    # CPU time and not the clock, so that a busy machine refuses nothing. The signal kills.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    with contextlib.suppress(InvalidRequest):
        compiler.compile("", *json.loads(text))
    connection.sendall(_FINISHED)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))

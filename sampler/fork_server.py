"""A helper process that forks for each job, and is replaced if it dies or hangs.

Each job has a connection of its own. The helper sends the fork's process id over it, the caller
sends the job, and the helper answers with the fork's exit code.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import IO, TypeVar

import psutil

_T = TypeVar("_T")

_NUMBER = struct.Struct("i")
_LOOK_SECONDS = 0.5
# A process hangs if it gets no CPU time for this many looks. A deadline would also end one that
# is only slow, on a busy machine.
_IDLE_LOOKS = 10


class ServerLost(Exception):
    """The job has no outcome, and the next one gets a new helper."""


class ForkServer:
    """`module` is run with `settings` as JSON on its standard input, and has to call `serve`."""

    def __init__(self, module: str, settings: object) -> None:
        self._module, self._settings = module, settings
        self._lock = threading.Lock()
        self._helper: _Helper | None = None
        self._closed = False

    def run(self, job: bytes) -> int:
        """The fork's exit code: 0, 1 after an exception, or minus its signal. This blocks."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(_LOOK_SECONDS)
            helper = self._running_helper()
            try:
                with theirs, self._lock:
                    socket.send_fds(helper.control, [b"."], [theirs.fileno()])
                fork = _receive(ours, helper.pid)
                unsent = memoryview(job)
                with contextlib.suppress(BrokenPipeError):  # The exit code tells why.
                    while unsent:
                        unsent = unsent[_while_working(fork, partial(ours.send, unsent)) :]
                    ours.shutdown(socket.SHUT_WR)
                return _receive(ours, fork)
            except (OSError, struct.error) as error:
                self._stop(helper)
                reason = "it hung" if isinstance(error, TimeoutError) else "it ended"
                raise ServerLost(reason) from error

    def close(self) -> None:
        """Ends the jobs under way too. This blocks."""
        with self._lock:
            self._closed, helper = True, self._helper
        if helper:
            self._stop(helper)

    def _running_helper(self) -> "_Helper":
        """It starts at first use, so an engine without jobs pays nothing for it."""
        with self._lock:
            if self._closed:
                raise OSError("the helper process is closed")
            self._helper = self._helper or _Helper(self._module, self._settings)
            return self._helper

    def _stop(self, helper: "_Helper") -> None:
        with self._lock:
            # All of a helper's jobs report its loss, and must not end its successor.
            if self._helper is helper:
                self._helper = None
                helper.kill()


class _Helper:
    def __init__(self, module: str, settings: object) -> None:
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Its own group, out of reach of the terminal's Ctrl-C, and ended as one.
                start_new_session=True,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )
        self.pid: int = self._process.pid
        # On a thread, because a helper that hangs while it starts never reads them.
        threading.Thread(target=_feed, args=(self._process.stdin, settings), daemon=True).start()

    def kill(self) -> None:
        # True for a dead one too, whose forks may live on, but not once its id can be reused.
        if self._process.is_running():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.control.close()
        self._process.wait()


def _feed(pipe: IO[bytes], settings: object) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(json.dumps(settings).encode())


def _receive(connection: socket.socket, pid: int) -> int:
    data = _while_working(pid, partial(connection.recv, _NUMBER.size))
    return int(_NUMBER.unpack(data)[0])


def _while_working(pid: int, call: Callable[[], _T]) -> _T:
    """Repeats a call that times out, for as long as the process gets any work done."""
    idle_looks, seconds = 0, None
    while idle_looks < _IDLE_LOOKS:
        with contextlib.suppress(TimeoutError):
            return call()
        before, seconds = seconds, _cpu_seconds(pid)
        idle_looks = idle_looks + 1 if seconds == before else 0
    raise TimeoutError


def _cpu_seconds(pid: int) -> float | None:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return None


def serve(work: Callable[[bytes], None]) -> None:
    """The helper's side. Returns when the caller's process is gone, however it went."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.settimeout(None)
    connections: dict[int, socket.socket] = {}
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(connections))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        connection = socket.socket(fileno=descriptors[0])
        connection.settimeout(None)
        # Or a fork could end before it is listed.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            try:
                for inherited in (control, *connections.values()):
                    inherited.close()
                work(connection.makefile("rb").read())
                os._exit(0)
            finally:
                os._exit(1)
        connections[pid] = connection
        _send(connection, pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _report_exits(connections: dict[int, socket.socket]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with connections.pop(ended[0]) as connection:
                _send(connection, os.waitstatus_to_exitcode(ended[1]))


def _send(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):  # The caller has given up.
        connection.sendall(_NUMBER.pack(number))

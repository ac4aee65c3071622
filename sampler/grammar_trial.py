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
import sys
import threading
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from weakref import WeakValueDictionary

import psutil

from headrace.checks import json_text
from headrace.errors import InvalidRequest
from headrace.sampler.fork_server import ForkServer, ServerLost, serve
from headrace.sampler.grammar import Grammar, GrammarCompiler, GrammarSource, GrammarTooCostly

_MAX_MEMORY_BYTES = 1 << 30
# Less than any thread that compiles or masks has, so what passes here has room to spare there.
_STACK_BYTES = 1 << 20
# Clients send the same few schemas again and again.
_REMEMBERED = 1024
_SECONDS_AT_FULL_PRIORITY = 0.2
_ATTEMPTS = 3
# How a trial ends at its limits of time, memory and stack. Other signals come from outside.
_AT_A_LIMIT = {-signal.SIGPROF, -signal.SIGXCPU, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS}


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
        settings = max_cpu_seconds, tokenizer_json, vocab_size, sorted(eos_token_ids)
        self._helper = ForkServer(__name__, settings)
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, bool] = OrderedDict()
        self._turns: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()

    def compile(self, param: str, whole: GrammarSource, *parts: GrammarSource) -> Grammar:
        text = json_text(param, [whole, *parts])
        if len(text) > self._max_characters:
            size = f"it is {len(text)} characters long, and the limit is {self._max_characters}"
            raise GrammarTooCostly(param, size)
        if not self._is_affordable(param, text):
            limits = f"over {self._max_cpu_seconds:g} s, or too much memory or depth"
            raise GrammarTooCostly(param, f"compiling it takes {limits}")
        return super().compile(param, whole, *parts)

    def close(self) -> None:
        """Ends the trials under way too. This blocks."""
        self._helper.close()
        super().close()

    def _is_affordable(self, param: str, text: str) -> bool:
        digest = hashlib.blake2b(text.encode()).digest()
        with self._lock:
            turn = self._turns.setdefault(digest, threading.Lock())
        with turn:  # Requests that come at once wait for the first one's trial.
            if (verdict := self._verdicts.get(digest)) is None:
                verdict = self._try(param, text)
                with self._lock:
                    self._verdicts[digest] = verdict
                    if len(self._verdicts) > _REMEMBERED:
                        self._verdicts.popitem(last=False)
        return verdict

    def _try(self, param: str, text: str) -> bool:
        lost = None
        for _ in range(_ATTEMPTS):
            try:
                code = self._helper.run(text.encode())
            except ServerLost as error:
                lost = str(error)
                continue
            if code >= 0 or code in _AT_A_LIMIT:
                return code == 0
        if lost:
            raise OSError(f"the process that tries grammars failed {_ATTEMPTS} times: {lost}")
        # So ends a trial in a container that has less memory left than the trial may take.
        reason = f"its trial was killed {_ATTEMPTS} times, probably for lack of memory"
        raise GrammarTooCostly(param, reason)


def _trial(compiler: GrammarCompiler, seconds: float, text: bytes) -> None:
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
    # CPU time and not the clock, so that a busy machine refuses nothing. The signal kills.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    with contextlib.suppress(InvalidRequest, GrammarTooCostly):
        compiler.compile("", *json.loads(text))


if __name__ == "__main__":
    max_seconds, *arguments = json.load(sys.stdin.buffer)
    serve(partial(_trial, GrammarCompiler(*arguments), max_seconds))

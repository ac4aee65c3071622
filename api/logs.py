"""What the server prints: log lines and start-up progress, all on stderr."""

import io
import logging
import os
import re
import sys
import threading
import time
import traceback
from typing import NoReturn

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict, Processor
from tqdm import tqdm

from headrace import Progress

LOG_LEVELS = ("debug", "info", "warning", "error")
PROGRESS_LOG_SECONDS = 5.0

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


def configure_logs(level: str = "info") -> None:
    """For the whole process: off a terminal, whatever Python prints becomes JSON."""
    # The server shows its own progress. transformers follows this variable too.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    structlog.configure(
        processors=[
            _add_request_ids,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *_renderers(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    for name in ("aiohttp", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_WithoutClientText(logging.WARNING)], False
    # Not on the root logger: a library with a handler of its own would then be heard twice.
    logging.lastResort = _LibraryWarnings(logging.WARNING)
    logger = logging.getLogger("headrace")
    logger.handlers, logger.propagate = [logging.lastResort], False
    sys.excepthook = lambda _, error, __: log.error("the server crashed", exc_info=error)
    threading.excepthook = _log_thread_crash
    # Last, as the log above must have the real one.
    if not sys.stderr.isatty():
        sys.stderr = _PrintsAsEntries(io.FileIO(sys.stderr.fileno(), "w", closefd=False))


def without_message(error: BaseException) -> str:
    """Where it was raised, and its type. Its message may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return "\n".join(
        [*(without_message(cause) for cause in causes if cause), frames + type(error).__name__]
    )


def _log_thread_crash(crash: threading.ExceptHookArgs) -> None:
    log.error("a thread crashed", exception=crash.exc_value and without_message(crash.exc_value))


def _renderers() -> list[Processor]:
    # Plain tracebacks in both: structlog's richer ones print local variables, and so prompts.
    if sys.stderr.isatty():
        plain = structlog.dev.plain_traceback
        return [structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=plain)]
    return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]


def _add_request_ids(_: object, __: str, event: EventDict) -> EventDict:
    event.update(structlog.contextvars.get_contextvars())
    return event


class _PrintsAsEntries(io.TextIOWrapper):
    """Stands in for stderr. It holds nothing back, so that no exit can lose a line."""

    def write(self, text: str) -> int:
        if text.strip():
            log.warning("printed", text=text.strip())
        return len(text)


class _LibraryWarnings(logging.Handler):
    """The engine is such a library too: it leaves `logging` to its host program."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        details = {"exception": without_message(error)} if error else {}
        write = log.error if record.levelno >= logging.ERROR else log.warning
        try:
            write(record.getMessage().rstrip(), logger=record.name, **details)
        except Exception:  # Logging must not raise into the library.
            self.handleError(record)


class _WithoutClientText(logging.Handler):
    """aiohttp quotes malformed requests and offered protocols, which hold prompts and keys.

    It does so in a record's arguments and exception, and asyncio below a record's first line.
    """

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        template = str(record.msg).partition("\n")[0].partition("(")[0]
        if isinstance(error, HttpProcessingError):
            log.warning("malformed HTTP", kind=type(error).__name__)
        else:
            details = {"exception": without_message(error)} if error else {}
            log.warning(re.sub("%[rsd]", "_", template), logger=record.name, **details)


class ProgressBars:
    """One bar for each phase of start-up, for a terminal."""

    def __init__(self) -> None:
        self._phase: str | None = None
        self._bar: tqdm[NoReturn] | None = None

    def update(self, progress: Progress) -> None:
        if self._bar is None or progress.phase != self._phase:
            self.close()
            self._phase = progress.phase
            self._bar = tqdm(desc=progress.phase, total=progress.total, unit="B", unit_scale=True)
        self._bar.total = progress.total
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressLines:
    """A log line when a phase of start-up begins and every few seconds after, for a file."""

    def __init__(self) -> None:
        self._phase: str | None = None
        self._logged_at = 0.0

    def update(self, progress: Progress) -> None:
        done_mb, total_mb = progress.done // 10**6, progress.total // 10**6
        if not total_mb:
            return  # A download knows only its small files at first.
        now = time.monotonic()
        if progress.phase != self._phase or now - self._logged_at >= PROGRESS_LOG_SECONDS:
            self._phase, self._logged_at = progress.phase, now
            log.info(progress.phase, done_mb=done_mb, total_mb=total_mb)

    def close(self) -> None:
        """Every line is already complete."""

"""What the server prints: log lines and start-up progress, all on stderr."""

import logging
import re
import sys
import time
import traceback
from typing import NoReturn

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict, Processor
from tqdm import tqdm

from headrace import Progress

PROGRESS_LOG_SECONDS = 5.0

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


def configure_logs() -> None:
    structlog.configure(
        processors=[
            _add_request_id,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *_renderers(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    for name in ("aiohttp", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_WithoutClientText(logging.WARNING)], False
    logger = logging.getLogger("headrace")
    logger.handlers, logger.propagate = [_EngineWarnings(logging.WARNING)], False


def without_message(error: BaseException) -> str:
    """Where it was raised, and its type. Its message may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return "\n".join(
        [*(without_message(cause) for cause in causes if cause), frames + type(error).__name__]
    )


def _renderers() -> list[Processor]:
    # Plain tracebacks in both: structlog's richer ones print local variables, and so prompts.
    if sys.stderr.isatty():
        plain = structlog.dev.plain_traceback
        return [structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=plain)]
    return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]


def _add_request_id(_: object, __: str, event: EventDict) -> EventDict:
    event.update(structlog.contextvars.get_contextvars())
    return event


class _EngineWarnings(logging.Handler):
    """As a library, the engine warns through `logging`, which its host program controls."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning(record.getMessage())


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

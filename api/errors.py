"""Failures, in the shape that OpenAI's clients read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from headrace import EngineError, GenerationError, InvalidRequest
from headrace.api.logs import log


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_json(self) -> dict[str, str | None]:
        return {
            "message": str(self),
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param,
            "code": self.code,
        }


def report(failure: Exception) -> ApiError:
    """Log a request's failure and return what its client is told."""
    match failure:
        case ApiError():
            error = failure
        case InvalidRequest():
            error = ApiError(400, str(failure), param=failure.param, code="invalid_value")
        case EngineError():
            error = ApiError(503, str(failure), code="engine_unavailable")
        case GenerationError():
            error = ApiError(500, str(failure), code="generation_failed")
        case _:
            log.error("unexpected error", exc_info=failure)
            error = ApiError(500, "internal error: see the server's log", code="internal_error")
    # Not the message, which may quote the request.
    log.warning("request failed", status=error.status, code=error.code, param=error.param)
    return error


@contextmanager
def under_wire_names(wire_names: Mapping[str, str]) -> Iterator[None]:
    """Make the engine's refusals name a field as the client spelled it."""
    try:
        yield
    except InvalidRequest as error:
        if error.param is None or error.param not in wire_names:
            raise
        wire_name = wire_names[error.param]
        raise InvalidRequest(str(error).replace(error.param, wire_name, 1), wire_name) from None

"""What a caller may have to catch."""


class InvalidRequest(ValueError):
    """A request that cannot be run. `param` names the field to change."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LoadError(RuntimeError):
    """The engine cannot start. The message is one line that says what to change."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class EngineError(RuntimeError):
    """The engine is closed or has failed, so the request cannot go on."""


class GenerationError(RuntimeError):
    """This request failed part-way. The engine and all other requests go on."""


class OverloadedError(RuntimeError):
    """The queue is full. Nothing was started, and the same request may be tried again."""

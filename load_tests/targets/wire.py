"""What the HTTP and websocket targets read alike."""

import msgspec

from headrace.load_tests.exchange import Exchange

_LONGEST_MESSAGE = 200


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    """In the words of completions, and in those of responses."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None

    def record(self, exchange: Exchange) -> None:
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        exchange.prompt_tokens = self.prompt_tokens or self.input_tokens or 0
        exchange.cached_tokens = details.cached_tokens or 0
        exchange.reported_tokens = (
            self.output_tokens if self.completion_tokens is None else self.completion_tokens
        )


def error_message(error: object) -> str:
    """One short line, from an error body in any server's shape."""
    match error:
        case bytes():
            try:
                return error_message(msgspec.json.decode(error))
            except ValueError:
                return error_message(error.decode(errors="replace"))
        case {"error": inner} | {"message": inner} | {"detail": inner}:
            return error_message(inner)
    return " ".join(str(error).split())[:_LONGEST_MESSAGE]

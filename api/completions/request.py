"""What a request to either completion route comes down to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from headrace import InvalidRequest, SamplingParams
from headrace.chat.prompt import Prompt


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonFields(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int = 1
    return_token_ids: bool = False


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    fields: CommonFields
    prompts: Sequence[Prompt]
    params: SamplingParams
    wire_names: Mapping[str, str]
    """What the client called the engine's fields."""

    def __post_init__(self) -> None:
        if self.fields.best_of > self.params.n:
            raise InvalidRequest(f"best_of is {self.fields.best_of} but cannot exceed n", "best_of")

    @property
    def return_token_ids(self) -> bool:
        """Without text, the ids are the answer."""
        return self.fields.return_token_ids or not self.params.detokenize

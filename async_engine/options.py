"""How an engine is set up."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from headrace.checks import checked
from headrace.errors import InvalidRequest, LoadError

_Positive = Annotated[int, Meta(ge=1, le=2**62)]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["safetensors", "dummy"]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    device: str = "auto"
    """auto, cuda, cuda:N, cpu (native kernels), reference (plain torch) or fake:MILLISECONDS."""
    load_format: LoadFormat = "safetensors"
    """dummy takes config.json alone: random weights, no tokenizer, prompts as token ids."""
    dtype: Dtype = "auto"
    """Type of the weights and the KV cache. The native CPU kernels take bfloat16 alone."""
    quantization: Literal["int8"] | None = None
    """Round the weights as they are loaded. It needs the native CPU kernels."""
    revision: str | None = None
    """A branch, tag or commit of a Hub model."""
    overlap: bool = True
    """Keep two steps in flight. The tokens are the same either way."""
    speculate: bool = False
    """Guess tokens from the sequence's own text, and check them in one step. None changes."""
    trace: str | None = None
    """A file to write a timeline of the stages to, when the engine closes."""
    context_length: _Positive | None = None
    """Most tokens in a prompt and its output together. The model's own by default."""
    kv_cache_bytes: _Positive | None = None
    """Size of the KV pool. By default it follows the memory available."""
    max_running: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    """Most sequences generating at once. The rest wait."""
    max_waiting: Annotated[int, Meta(ge=0, le=2**62)] = 16_384
    """Most sequences queued beyond those that can run. More are refused as overload."""
    step_timeout: Annotated[float, Meta(ge=0.01, le=1e9)] = 600.0
    """Seconds after which a step that has not landed fails the engine."""
    grammar_characters: _Positive = 1 << 20
    """Longest schema, regex or set of tools that is enforced, as JSON."""
    grammar_seconds: Annotated[float, Meta(ge=1e-3, le=1e6)] = 3.0
    """CPU time after which compiling one is stopped, and the request refused."""
    step_tokens: Annotated[int, Meta(ge=1, le=2**17)] | None = None
    """Most tokens computed in one step. Longer prompts are read in chunks."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Threads of the native CPU kernels. By default, one for each core this process may use."""

    def __post_init__(self) -> None:
        try:
            for field in fields(self):
                value = checked(field.name, getattr(self, field.name), field.type)
                object.__setattr__(self, field.name, value)
        except InvalidRequest as error:
            raise LoadError(str(error)) from None
        if not re.fullmatch(r"auto|cpu|reference|(cuda|fake)(:[0-9]{1,4})?", self.device):
            raise LoadError(
                f"device is {self.device!r}: use auto, cuda[:N], cpu, reference or fake"
            )


class EngineKeywords(TypedDict, total=False):
    """`EngineOptions` as keyword arguments, for type checkers."""

    device: str
    load_format: LoadFormat
    dtype: Dtype
    quantization: Literal["int8"] | None
    revision: str | None
    overlap: bool
    speculate: bool
    trace: str | None
    context_length: int | None
    kv_cache_bytes: int | None
    max_running: int | None
    max_waiting: int
    step_timeout: float
    grammar_characters: int
    grammar_seconds: float
    step_tokens: int | None
    threads: int | None

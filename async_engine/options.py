"""How an engine is set up."""

import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from headrace.checks import MAX_SCHEMA_SIZE, checked
from headrace.errors import InvalidRequest, LoadError

_Positive = Annotated[int, Meta(ge=1, le=2**62)]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["safetensors", "dummy"]


def _option(default: object, meaning: str, metavar: str | None = None) -> Any:
    """`headrace serve` makes a flag of each option, and shows its meaning in `--help`."""
    return field(default=default, metadata={"help": meaning, "metavar": metavar})


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    device: str = _option(
        "auto",
        "auto, cuda, cuda:N, cpu (native kernels), reference (plain torch), "
        "or fake:MILLISECONDS for load tests, whose steps take that long and make up their tokens",
    )
    load_format: LoadFormat = _option(
        "safetensors",
        "dummy makes random weights from config.json alone, for benchmarks; "
        "it has no tokenizer, so prompts must be token ids",
    )
    dtype: Dtype = _option(
        "auto", "type of the weights and the KV cache; the native CPU kernels take bfloat16 alone"
    )
    quantization: Literal["int8"] | None = _option(
        None, "round the weights as they are loaded, for the native CPU kernels"
    )
    revision: str | None = _option(None, "a branch, tag or commit of a Hub model")
    overlap: bool = _option(
        True, "work on the next step while this one is turned into text; no token changes"
    )
    speculate: bool = _option(
        False, "guess tokens from the request's own text while few streams run; no token changes"
    )
    trace: str | None = _option(
        None, "on closing, write a timeline of the stages for Perfetto", "FILE"
    )
    context_length: _Positive | None = _option(
        None, "most tokens in a prompt and its output together (default: the model's own)", "TOKENS"
    )
    kv_cache_bytes: _Positive | None = _option(
        None,
        "size of the KV cache, such as 512MiB or 4GB (default: follows the memory available)",
        "SIZE",
    )
    max_running: Annotated[int, Meta(ge=1, le=2**16)] | None = _option(
        None, "most sequences generating at once; the rest wait (default: CPU 128, GPU 256)", "N"
    )
    max_waiting: Annotated[int, Meta(ge=0, le=2**62)] = _option(
        16_384, "most sequences queued; more are refused as overload", "N"
    )
    step_timeout: Annotated[float, Meta(ge=0.01, le=1e9)] = _option(
        600.0, "a step that takes longer fails the engine", "SECONDS"
    )
    grammar_characters: _Positive = _option(
        MAX_SCHEMA_SIZE, "longest schema, regex or set of tools that is enforced, as JSON", "N"
    )
    grammar_seconds: Annotated[float, Meta(ge=1e-3, le=1e6)] = _option(
        3.0, "CPU time that compiling a schema, a regex or a set of tools may take", "SECONDS"
    )
    step_tokens: Annotated[int, Meta(ge=1, le=2**17)] | None = _option(
        None,
        "most tokens computed in one step; longer prompts are read in chunks "
        "(default: CPU 256, GPU 4096)",
        "TOKENS",
    )
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = _option(
        None, "threads of the native CPU kernels (default: one for each usable core)", "N"
    )

    def __post_init__(self) -> None:
        try:
            for option in fields(self):
                value = checked(option.name, getattr(self, option.name), option.type)
                object.__setattr__(self, option.name, value)
        except InvalidRequest as error:
            raise LoadError(str(error)) from None
        if not re.fullmatch(r"auto|cpu|reference|(cuda|fake)(:[0-9]{1,4})?", self.device):
            raise LoadError(
                f"device is {self.device!r}: use auto, cuda[:N], cpu, reference or fake"
            )


class EngineKeywords(TypedDict, total=False):
    """`EngineOptions` as keyword arguments, for type checkers. A test keeps the two equal."""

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

"""An async streaming engine for language models."""

from typing import TYPE_CHECKING

from headrace import old_paths as _old_paths
from headrace.chat.prompt import Chat
from headrace.chat.tokenizer import Tokenizer
from headrace.errors import EngineError, GenerationError, InvalidRequest, LoadError, OverloadedError
from headrace.interface import Stream
from headrace.results import Delta, Logprob, Part, Progress, Result, Usage
from headrace.sampler.params import SamplingParams
from headrace.stats import Stats

if TYPE_CHECKING:
    from headrace.engine import AsyncEngine
else:

    def __getattr__(name: str) -> object:
        # The engine imports torch, which takes seconds that `headrace --help` should not pay.
        if name == "AsyncEngine":
            from headrace.engine import AsyncEngine

            return AsyncEngine
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_old_paths.register()

__all__ = [
    "AsyncEngine",
    "Chat",
    "Delta",
    "EngineError",
    "GenerationError",
    "InvalidRequest",
    "LoadError",
    "Logprob",
    "OverloadedError",
    "Part",
    "Progress",
    "Result",
    "SamplingParams",
    "Stats",
    "Stream",
    "Tokenizer",
    "Usage",
]

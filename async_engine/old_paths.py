"""Programs may import a public type from the module that held it in a release."""

import sys
from importlib import import_module

_MOVED = {
    "headrace.admission": "headrace.chat.prompt",  # Prompt
    "headrace.sampler.validation": "headrace.checks",  # InvalidRequest
    "headrace.stream": "headrace.interface",  # Stream
    "headrace.text.tokenizer": "headrace.chat.tokenizer",  # Tokenizer
}


def register() -> None:
    for old, new in _MOVED.items():
        package, _, name = old.rpartition(".")
        sys.modules[old] = module = import_module(new)
        setattr(import_module(package), name, module)

"""What every runner on a GPU settles as it starts: its limits, its type, and what went wrong."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from headrace.errors import LoadError
from headrace.options import EngineOptions

DEFAULT_MAX_RUNNING = 256
DEFAULT_STEP_TOKENS = 4096
# For the graphs, for fragmentation, and for the cuBLAS kernels that load on first use.
HEADROOM_BYTES = 1 << 30
HEADROOM_SHARE = 0.05


def pool_blocks(asked_bytes: int | None, block_bytes: int, useful: int, free: int) -> int:
    """`useful` blocks would give every slot a full context."""
    room = max(0, free - HEADROOM_BYTES)
    if room < block_bytes:
        raise LoadError(
            "the GPU has no memory left for the KV cache: "
            "lower step_tokens or max_running, or use a smaller model"
        )
    if asked_bytes is None:
        return max(1, min(useful, int(room * (1 - HEADROOM_SHARE)) // block_bytes))
    if not block_bytes <= asked_bytes <= room:
        raise LoadError(
            f"kv_cache_bytes is {asked_bytes:,}: set it between one block ({block_bytes:,}) "
            f"and what the GPU has left ({room:,})"
        )
    return asked_bytes // block_bytes


def chosen_dtype(stored: torch.dtype | None, options: EngineOptions) -> torch.dtype:
    if options.dtype == "auto":
        return torch.float16 if stored == torch.float16 else torch.bfloat16
    dtype: torch.dtype = getattr(torch, options.dtype)
    return dtype


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(f"the GPU has too little memory for {advice}") from error


def is_for_want_of_a_compiler(error: Exception) -> bool:
    """Triton builds its launchers in C, unless its cache has them, so only trying can tell."""
    if isinstance(error, RuntimeError):
        return "C compiler" in str(error)
    return isinstance(error, subprocess.CalledProcessError | FileNotFoundError)

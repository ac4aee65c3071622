"""The best that simple torch operations get from this machine, and what a model asks of it."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from headrace.backends.host import usable_cores
from headrace.model.config import read_config
from headrace.model.description import Attention, Experts, Model
from headrace.model.files import find_model
from headrace.model.stored import Matrix

_BF16_BYTES = 2
_SECONDS_EACH = 0.4


def bytes_per_s(size: int) -> float:
    """The fastest of three ways to read `size` bytes, which should be more than the caches hold."""
    matrix = torch.ones(size // 4 // 4096, 4096)
    flat, vector = matrix.view(-1), torch.ones(4096)
    half = len(flat) // 2
    reads = (flat.sum, lambda: matrix @ vector, lambda: flat[:half] @ flat[half:])
    # Medians, as for the decode steps: on a shared machine a lucky read is twice as fast.
    return matrix.nbytes / min(statistics.median(_times(read)) for read in reads)


def multiply_adds_per_s(dtype_name: str) -> float:
    """The fastest of a few square matrix products."""
    best = 0.0
    for side in (256, 512, 1024, 2048):
        if best and side**3 / best > _SECONDS_EACH:
            break  # Without bfloat16 instructions, torch is very slow at it.
        matrix = torch.rand(side, side).to(getattr(torch, dtype_name))
        best = max(best, side**3 / min(_times(partial(torch.mm, matrix, matrix.T))))
    return best


def _times(operation: Callable[[], object]) -> list[float]:
    torch.set_num_threads(usable_cores())
    times: list[float] = []
    while len(times) < 2 or sum(times) < _SECONDS_EACH:
        started = time.perf_counter()
        operation()
        times.append(time.perf_counter() - started)
    return times


def config_of(model: str) -> Model:
    return read_config(find_model(model, None, lambda progress: None, config_only=True))


def decode_bytes(model: Model) -> int:
    """The weights that a step of one token reads. A short context's KV cache adds about 1%."""
    return _BF16_BYTES * (_layer_weights(model) + model.head.size)


def prefill_multiply_adds(model: Model, tokens: int) -> int:
    # Scores and values, each over half of the square.
    attention = sum(layer.output.inputs for layer in model.parts(Attention)) * tokens**2
    return tokens * _layer_weights(model) + attention


def _layer_weights(model: Model) -> int:
    """Those that one token meets."""
    not_met = model.embedding.size + model.head.size
    not_met += model.layer_inputs.table.size if model.layer_inputs else 0
    for experts in model.parts(Experts):
        count = experts.router.outputs
        not_met += (experts.gate_up.size + experts.down.size) // count * (count - experts.chosen)
    return sum(matrix.size for matrix in model.parts(Matrix)) - not_met

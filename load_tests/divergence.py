"""What a GGUF file costs in quality: `python -m headrace.load_tests.divergence MODEL FILE`.

The measure is the mean KL divergence from the predictions of MODEL, which the file was made from.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import anyio
import torch
from torch import Tensor

from headrace.backends.cpu.device import CpuDevice
from headrace.backends.reference import ReferenceRunner
from headrace.cache.block_pool import blocks_for
from headrace.chat.tokenizer import Tokenizer
from headrace.errors import LoadError
from headrace.load_tests.perplexity import TEXT, WINDOW_TOKENS
from headrace.model.checkpoint import Checkpoint, TensorSource
from headrace.model.config import describe, read_config
from headrace.model.description import Model
from headrace.model.files import find_model
from headrace.model.gguf.config import config_of
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.source import GgufTensors
from headrace.options import EngineOptions
from headrace.scheduling.step import Span, Step

_OPTIONS = EngineOptions(step_tokens=WINDOW_TOKENS)


class Divergences(NamedTuple):
    exact: float
    """Of the file's values, computed in float32."""
    native: float
    """Of the native kernels, which round their inputs too."""


def divergences(folder: Path, path: Path, token_ids: list[int]) -> Divergences:
    original, file = read_config(folder), GgufFile(path)
    config = config_of(file)
    model = describe(path, config, None)
    if model.vocab_size != original.vocab_size:
        raise LoadError(f"{path} was not made from {folder}: their vocabularies differ in size")
    tensors = GgufTensors(file, config, model, lambda _: None)
    steps = list(_windows(token_ids, min(WINDOW_TOKENS, model.max_positions)))
    wanted = list(_in_float32(original, Checkpoint(folder, lambda _: None), steps))
    return Divergences(
        *(_mean_divergence(wanted, run(model, tensors, steps)) for run in (_in_float32, _natively))
    )


def _windows(token_ids: list[int], size: int) -> Iterator[Step]:
    for start in range(0, len(token_ids), size):
        window = tuple(token_ids[start : start + size])
        span = Span(0, 0, window, tuple(range(blocks_for(len(window)))))
        yield Step.of((span,), tuple(range(len(window))), rows=())


def _in_float32(model: Model, source: TensorSource, steps: list[Step]) -> Iterator[Tensor]:
    runner = ReferenceRunner(model, source, model.vocab_size, _OPTIONS)
    for step in steps:
        runner.forward(step)
        yield runner.logits


def _natively(model: Model, source: TensorSource, steps: list[Step]) -> Iterator[Tensor]:
    with contextlib.closing(CpuDevice(model, source, model.vocab_size, _OPTIONS)) as device:
        for step in steps:
            device.enqueue_forward(step)
            device.enqueue_sample(step)
            anyio.run(device.receive)
            yield device.read_logits(step.token_count)


def _mean_divergence(wanted: Iterable[Tensor], actual: Iterable[Tensor]) -> float:
    by_token: list[float] = []
    for pair in zip(wanted, actual, strict=True):
        before, after = (torch.log_softmax(logits, -1) for logits in pair)
        by_token += (before.exp() * (before - after)).sum(-1).tolist()
    return statistics.fmean(by_token)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("model", help="the checkpoint, as a folder or a name on the Hub")
    parser.add_argument("file", type=Path, help="a GGUF file that was made from it")
    flags = parser.parse_args()
    try:
        folder = find_model(flags.model, None, lambda _: None)
        token_ids = Tokenizer.load(folder).encode(TEXT.read_text(encoding="utf-8"))
        exact, native = divergences(folder, flags.file, token_ids)
    except LoadError as error:
        sys.exit(str(error))
    print(f"mean KL divergence: the file's exact values {exact:.5f}, as served {native:.5f}")


if __name__ == "__main__":
    main()

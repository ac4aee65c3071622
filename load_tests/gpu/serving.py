"""Random-weight models under load, in headrace and in transformers' continuous batching."""

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

from headrace import AsyncEngine, SamplingParams
from headrace.model.checkpoint import TensorSource
from headrace.model.config import read_config
from headrace.model.description import Experts, Model
from headrace.model.pieces import MatrixReader
from headrace.model.stored import Matrix

SHAPES = Path(__file__).parent.parent / "shapes"
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True, slots=True)
class ServingLoad:
    model: Path
    streams: int
    prompt_tokens: int
    output_tokens: int

    @property
    def mean_context(self) -> int:
        return self.prompt_tokens + self.output_tokens // 2

    def prompts(self, seed: int) -> list[list[int]]:
        rng, token_ids = random.Random(seed), range(read_config(self.model).vocab_size)
        return [rng.choices(token_ids, k=self.prompt_tokens) for _ in range(self.streams)]


class Rates(NamedTuple):
    tokens_per_second: float
    """Output tokens, over the time of prefill and decode together."""
    decode_steps_per_second: float
    """From the last stream's first token to the first stream's last."""


async def run_headrace(load: ServingLoad, *, overlap: bool = True) -> Rates:
    async with AsyncEngine(
        load.model, load_format="dummy", device="cuda", overlap=overlap, max_running=load.streams
    ) as engine:
        await _stream_all(engine, load, seed=0)
        return await _stream_all(engine, load, seed=1)


async def _stream_all(engine: AsyncEngine, load: ServingLoad, seed: int) -> Rates:
    params, prompts = SamplingParams(max_tokens=load.output_tokens, **SAMPLING), load.prompts(seed)
    firsts: list[tuple[float, int]] = []
    lasts: list[tuple[float, int]] = []

    def reading() -> tuple[float, int]:
        return time.monotonic(), engine.stats().steps

    async def read(prompt: list[int]) -> None:
        async with engine.stream(prompt, params) as stream:
            await anext(stream)
            firsts.append(reading())
            async for _ in stream:
                pass
            lasts.append(reading())

    started = time.monotonic()
    async with anyio.create_task_group() as readers:
        for prompt in prompts:
            readers.start_soon(read, prompt)
    rate = load.streams * load.output_tokens / (time.monotonic() - started)
    seconds, steps = (end - start for start, end in zip(firsts[-1], lasts[0], strict=True))
    if steps <= 0:
        raise RuntimeError("the streams never decoded all together: make their outputs longer")
    return Rates(rate, steps / seconds)


def run_transformers(load: ServingLoad, device: torch.device, **batching: Any) -> float:
    """Output tokens a second. The first call, which is not timed, warms it up."""
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(load.model)).eval()
    config = GenerationConfig(
        max_new_tokens=load.output_tokens, do_sample=True, eos_token_id=-1, **SAMPLING
    )
    try:
        for prompts in (load.prompts(seed=0), load.prompts(seed=1)):
            started = time.monotonic()
            outputs = model.generate_batch(prompts, config, persistent_manager=True, **batching)
            seconds = time.monotonic() - started
    finally:
        model.destroy_cached_continuous_batching_manager()
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    if tokens != load.streams * load.output_tokens:
        raise RuntimeError(f"transformers generated {tokens} tokens, which is not all of them")
    return tokens / seconds


def peer_has_flash_attention() -> bool:
    """Without it, continuous batching also turns off its CUDA graphs and its own overlap."""
    checks = is_flash_attn_2_available, is_flash_attn_3_available
    return any(check(kernels_fallback_ok=True) for check in checks)


def bytes_read_by_a_step(model: Model, source: TensorSource) -> int:
    """For one token: all matrices but the embedding, of experts the chosen, and no KV or state."""
    shares: dict[Matrix, float] = {model.embedding: 0}
    for experts in model.parts(Experts):
        shares[experts.gate_up] = shares[experts.down] = experts.chosen / experts.down.experts
    return sum(
        round(piece.size_in_bytes(plain_bytes=2) * shares.get(matrix, 1))
        for matrix in model.parts(Matrix)
        for piece in MatrixReader(matrix, source, int8=False).pieces
    )

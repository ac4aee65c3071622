"""What int8 weights cost in perplexity: `python -m headrace.load_tests.perplexity MODEL`.

The text is the first three chapters of Lewis Carroll's "Alice's Adventures in Wonderland" (1865),
which is in the public domain.
"""

import math
import statistics
import sys
from pathlib import Path

import anyio

from headrace import AsyncEngine, SamplingParams

TEXT = Path(__file__).with_name("alice.txt")
WINDOW_TOKENS = 1024


async def perplexity(engine: AsyncEngine, text: str) -> float:
    """Over windows that do not overlap."""
    if engine.tokenizer is None:
        raise ValueError("perplexity needs a tokenizer")
    token_ids, logprobs = engine.tokenizer.encode(text), []
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
    for start in range(0, len(token_ids), WINDOW_TOKENS):
        result = await engine.generate(token_ids[start : start + WINDOW_TOKENS], params)
        logprobs += [entry.logprob for entry in result.prompt_logprobs or () if entry]
    return math.exp(-statistics.fmean(logprobs))


async def compare(model: str, text: str) -> tuple[float, float]:
    """With bfloat16 weights, and with int8."""
    async with AsyncEngine(model, device="cpu") as engine:
        exact = await perplexity(engine, text)
    async with AsyncEngine(model, quantization="int8") as engine:
        return exact, await perplexity(engine, text)


if __name__ == "__main__":
    exact, rounded = anyio.run(compare, sys.argv[1], TEXT.read_text())
    print(f"perplexity: bfloat16 {exact:.3f}, int8 {rounded:.3f} ({rounded / exact - 1:+.2%})")

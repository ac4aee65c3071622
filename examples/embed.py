"""Run the engine inside your own program, with no server.

Usage: python embed.py [MODEL]
"""

import asyncio
import sys

from headrace import AsyncEngine, SamplingParams


async def main(model: str) -> None:
    async with AsyncEngine(model) as engine:
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        # Leaving this block, even part-way, frees the request.
        async with engine.stream(chat, SamplingParams(temperature=0, max_tokens=64)) as stream:
            async for delta in stream:
                print(delta.text, end="", flush=True)
        print()

        # Requests that run at the same time share each step of the model.
        prompts = ["1, 2, 3,", "Monday, Tuesday,"]
        params = SamplingParams(temperature=0, max_tokens=6)
        results = await asyncio.gather(*(engine.generate(prompt, params) for prompt in prompts))
        for prompt, result in zip(prompts, results, strict=True):
            print(f"{prompt}{result.text} [{result.usage.completion_tokens} tokens]")

        stats = engine.stats()
        print(f"{stats.steps} steps on {engine.device}, {stats.running} requests still running")


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"))

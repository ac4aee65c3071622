import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import AsyncEngine, SamplingParams
from headrace.backends.cpu.library import best_instruction_set
from headrace.model.files import find_model
from tests.support import SMOLLM

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "The history of the water mill begins",
    "def quicksort(items):\n",
    [{"role": "user", "content": "Explain why the sky is blue, in detail."}],
    [{"role": "user", "content": "Write a short story about an otter."}],
)


@pytest.mark.anyio
@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE_MOE, marks=pytest.mark.families)])
async def test_float32_transformers_agrees_with_the_greedy_tokens(name):
    folder = find_model(name, None, lambda _: None)
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    async with AsyncEngine(folder, device="cpu") as engine:
        assert engine.device.startswith(f"cpu ({best_instruction_set()}")
        results = [await engine.generate(prompt, params) for prompt in PROMPTS]

    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    agreed = 0
    for result in results:
        ids = torch.tensor([[*result.prompt_token_ids, *result.token_ids]])
        with torch.no_grad():
            picks = oracle(ids[:, :-1], logits_to_keep=100).logits.argmax(dim=2)
        agreed += int((picks == ids[:, -100:]).sum())
    assert agreed / (100 * len(PROMPTS)) >= 0.96

"""The architectures that are tested through transformers, and what their output must be."""

import asyncio

import pytest
import torch

from headrace import SamplingParams

EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
SMALL_EXPERTS = EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
# Wider than the check at load can see.
WINDOW = {"sliding_window": 30}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
PLAIN = "cohere gemma glm4 gpt2 gpt_bigcode gpt_neox granite olmo2 opt phi smollm3 stablelm"
FAMILIES = {family: {} for family in PLAIN.split()} | {
    "cohere2": ALTERNATING,
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.0},
    "gemma3_text": ALTERNATING,
    "granitemoe": EXPERTS,
    "mixtral": EXPERTS | WINDOW,
    "olmo3": ALTERNATING,
    "olmoe": EXPERTS,
    "phi3": WINDOW,
    "phimoe": EXPERTS | WINDOW,
    "qwen2_moe": SMALL_EXPERTS,
    "qwen3_moe": SMALL_EXPERTS,
    "starcoder2": WINDOW,
}


async def assert_greedy_as_in_transformers(engine, model, prompts, vocab_size):
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    for result in await asyncio.gather(*(engine.generate(prompt, params) for prompt in prompts)):
        with torch.no_grad():
            logits = model(torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])).logits
        best = logits[0, -6:, :vocab_size].log_softmax(1).max(1)
        assert result.token_ids == best.indices.tolist()
        assert [p.logprob for p in result.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)

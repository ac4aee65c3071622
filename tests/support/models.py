"""Tiny models with random weights, saved as transformers saves real ones."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizers import save_tokenizer, sentencepiece_backend

TINY = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_model(family="llama", **settings):
    """A float32 model whose weights bfloat16 holds exactly."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | settings))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # transformers starts biases at 0 and norms at 1, where leaving them out would not show.
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if "norm" in name:
                noise = 1 + 0.3 * noise
            else:
                noise *= 1.5 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3
            weight.copy_(noise.bfloat16())
    return model.eval()


def save_model(folder, model, **save_options):
    """With a tokenizer that is a little smaller than the model's vocabulary."""
    model.save_pretrained(folder, **save_options)
    return save_tokenizer(folder, sentencepiece_backend())

"""As `compile_kernels`, for two layers of a real model that runs through transformers.

python -m tests.support.compile_transformers CAPABILITY SHAPE
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.backends.hf import model as hf_model
from headrace.backends.hf.cuda_runner import HfCudaRunner
from headrace.model.hf_config import HfConfig
from headrace.options import EngineOptions
from tests.support.compile_kernels import compile_instead_of_launching, describe, serve_a_mixed_load
from tests.support.strict_meta import StrictMeta, UploadingMetaGpu

SHAPES = {
    # An odd number of logits.
    "gpt2": ("gpt2", {}),
    # 48 heads of 128 columns share their keys.
    "starcoder": ("gpt_bigcode", {"n_embd": 6144, "n_head": 48, "n_positions": 8192}),
    # Heads of 80 columns.
    "phi-2": ("phi", {"hidden_size": 2560}),
    # Keys of 192 columns, and values of 128.
    "deepseek-v3": ("deepseek_v3", {}),
}


def build_without_weights(config, dtype):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config.whole, attn_implementation="eager")
    return model.to(dtype).eval()


def main(capability, shape):
    launches = compile_instead_of_launching(int(capability))
    family, settings = SHAPES[shape]
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, num_hidden_layers=2, **settings).save_pretrained(folder)
        config = HfConfig(Path(folder), None)
    hf_model._load = build_without_weights
    with StrictMeta():
        runner = HfCudaRunner(UploadingMetaGpu(0), config, config.vocab_size, EngineOptions())
    warmed = set(launches)
    launches.clear()
    serve_a_mixed_load(runner)
    report = {
        "warmed": [describe(kernel) for kernel in warmed],
        "launches_after_start_up": len(launches),
        "compiled_after_start_up": [kernel.name for kernel in set(launches) - warmed],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

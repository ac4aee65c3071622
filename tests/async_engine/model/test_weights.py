"""Weights are read a slab at a time."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from headrace.model import weights
from tests.support.devices import RandomTensors, all_logits, described, open_backend, random_tokens
from tests.support.models import random_model

PEAK_OVER_SIZE = r"""
import re, sys
from pathlib import Path
from headrace.backends.cpu.packing import pack_weights
from headrace.model.checkpoint import Checkpoint
from headrace.model.config import read_config

def status(field):
    return 1024 * int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])

def load(folder):
    pack_weights(read_config(folder), Checkpoint(folder, lambda _: None), False, 2)

small, large = map(Path, sys.argv[1:])
load(small)
idle = status("VmRSS")
load(large)
print((status("VmHWM") - idle) / (large / "model.safetensors").stat().st_size)
"""


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("reference", {}), ("portable", {}), ("portable", {"quantization": "int8"})],
)
def test_size_of_the_slabs_changes_nothing(monkeypatch, family, kind, options):
    def logits():
        model = described(family, intermediate_size=75, moe_intermediate_size=75, head_dim=12)
        with open_backend(kind, model, RandomTensors(), **options) as run:
            return all_logits(run, [random_tokens(20, model.vocab_size)])[0]

    whole = logits()
    monkeypatch.setattr(weights, "_FEWEST_IN_A_SLAB", 1)
    assert torch.equal(logits(), whole)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_model_that_is_nearly_all_one_table_is_never_in_memory_twice(tmp_path, tiny_llama):
    small = random_model(hidden_size=512, tie_word_embeddings=True).bfloat16()
    small.config.vocab_size = 150_000
    small.config.save_pretrained(tmp_path)
    table = {"model.embed_tokens.weight": torch.ones(150_000, 512, dtype=torch.bfloat16)}
    save_file(small.model.state_dict(prefix="model.") | table, tmp_path / "model.safetensors")
    command = [sys.executable, "-c", PEAK_OVER_SIZE, tiny_llama, tmp_path]
    assert 0.9 < float(subprocess.check_output(command)) < 1.15

"""Stands in for a row's process in a rehearsal of the GPU report, and for the server it starts."""

import sys
import tempfile
from pathlib import Path

from tests.support.interpreter import use_interpreter

if __name__ == "__main__":
    use_interpreter()

import numpy as np
import pytest
from transformers import AutoConfig, ContinuousBatchingConfig

from headrace.load_tests.gpu import row_process
from headrace.load_tests.gpu.layers import LayerSizes
from headrace.load_tests.gpu.products import ProductSizes
from headrace.load_tests.gpu.serving import ServingLoad
from headrace.load_tests.gpu.sizes import Sizes
from headrace.load_tests.gpu.tiles import SweepSizes
from headrace.load_tests.launcher import run_headrace
from tests.support.gpu import use_stand_in
from tests.support.models import tiny_settings

_ONE_HEAD = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def toy_sizes(folder, stretch=1):
    """A server's streams are `stretch` times as long as the interpreter needs them."""

    def toy(name, family, positions=16, **settings):
        own = {"max_position_embeddings": positions, "dtype": "float16"} | _ONE_HEAD | settings
        AutoConfig.for_model(family, **tiny_settings(family) | own).save_pretrained(folder / name)
        return folder / name

    dense, longer = toy("toy", "llama"), toy("longer-toy", "llama", 64 * stretch)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    return Sizes(
        logits=(2, 500),
        ballast_bytes=1 << 20,
        repeats=1,
        solo=ServingLoad(dense, 1, 2, 5),
        crowd=ServingLoad(dense, 2, 2, 8),
        sockets=ServingLoad(longer, 2, 2, 12 * stretch),
        company=ServingLoad(longer, 1, 2, 60 * stretch),
        long_prompt=5,
        long_context=12,
        batch=2,
        short_context=3,
        moe=toy("moe", "qwen3_moe"),
        hybrid=toy("hybrid", "qwen3_5_text", **_HYBRID),
        peer_options={"continuous_batching_config": batching},
        launcher=("-m", "tests.support.gpu_rehearsal"),
        layers=LayerSizes(rows=1, experts=(3, 2, 16, 8), delta_rule=(1, 2, 4)),
        products=ProductSizes((8, 256), batches=(1, 3)),
        sweep=SweepSizes(
            {"decode": ((20, 1),), "prefill": ((0, 3),)}, {"decode_keys": (16,), "stages": (1,)}
        ),
    )


if __name__ == "__main__":
    use_stand_in(pytest.MonkeyPatch())
    # The interpreter computes with numpy, which warns of the infinities that kernels rely on.
    np.seterr(all="ignore")
    if sys.argv[1] == "serve":
        run_headrace()
    else:
        row_process.main(toy_sizes(Path(tempfile.mkdtemp())))

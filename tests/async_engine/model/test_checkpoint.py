import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.backends.torch_memory import TorchPlacer
from headrace.errors import LoadError
from headrace.model import safetensors_files
from headrace.model.checkpoint import Checkpoint
from headrace.model.config import read_config
from headrace.model.weights import load_weights
from tests.support.models import random_model

UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def whole(tmp_path):
    random_model().save_pretrained(tmp_path)
    return tmp_path / "model.safetensors"


@pytest.fixture
def shards(tmp_path):
    random_model().save_pretrained(tmp_path, max_shard_size="100kB")
    return sorted(tmp_path.glob("*.safetensors"))


def load(folder):
    reports = []
    placer = TorchPlacer(torch.float32, torch.device("cpu"))
    load_weights(read_config(folder), Checkpoint(folder, reports.append), placer)
    return reports


def refusal(folder):
    with pytest.raises(LoadError) as caught:
        load(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rewrite(path, changes):
    tensors = load_file(path) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, path)


def test_progress_climbs_to_the_size_of_the_files(tmp_path, shards):
    reports = load(tmp_path)
    total = sum(shard.stat().st_size for shard in shards)
    done = [report.done for report in reports]
    assert {(report.phase, report.total) for report in reports} == {("load", total)}
    assert done == sorted(set(done))
    assert done[0] < total / 2 < done[-2] < done[-1] == total


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:100], lambda data: data[:-1], lambda _: LFS_POINTER],
    ids=["empty", "cut in the header", "one byte short", "Git LFS pointer"],
)
def test_damaged_file_is_named(tmp_path, whole, damage):
    whole.write_bytes(damage(whole.read_bytes()))
    assert f"{whole} is missing or cut off" in refusal(tmp_path)


def file_of(entry, data, header_size=None):
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    return (header_size or len(header)).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("shape", "end", "header_size"),
    [([1], 4, 1 << 60), ([1], 4, 90_000_000), ([1 << 40], 4 << 40, None), ([1 << 62] * 2, 4, None)],
    ids=["huge header", "header past the end", "huge tensor", "shape that overflows"],
)
def test_header_that_claims_a_huge_size_is_named(tmp_path, whole, shape, end, header_size):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}
    whole.write_bytes(file_of(entry, bytes(4), header_size))
    assert f"{whole} is missing or cut off" in refusal(tmp_path)


def test_type_that_torch_lacks_is_named(tmp_path, whole):
    whole.write_bytes(file_of({"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}, bytes(3)))
    assert "F6_E2M3" in refusal(tmp_path)


def test_missing_shard_is_named(tmp_path, shards):
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(tmp_path)


@pytest.mark.parametrize("content", ["{}", '{"weight_map": []}', '{"weight_map": {"a'])
def test_damaged_index_is_named(tmp_path, shards, content):
    (tmp_path / "model.safetensors.index.json").write_text(content)
    assert "model.safetensors.index.json" in refusal(tmp_path)


def test_pickled_weights_are_not_read(tmp_path, whole):
    whole.rename(tmp_path / "pytorch_model.bin")
    assert "only safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lack {UP}"),
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({"model.embed_tokens.weight": None}, "lack model.embed_tokens.weight"),
        ({UP: torch.zeros(64, 104)}, f"{UP} has shape (64, 104) but config.json says (104, 64)"),
        ({UP: torch.zeros(104, 64, dtype=torch.int8)}, f"{UP} is torch.int8"),
        ({f"{UP}_scale": torch.ones(1)}, f"hold {UP}_scale"),
    ],
    ids=["missing", "no head", "no table", "wrong shape", "quantized", "unused"],
)
def test_tensor_that_does_not_fit_the_config_is_named(tmp_path, whole, changes, message):
    rewrite(whole, changes)
    assert message in refusal(tmp_path)


def test_stored_rotary_frequencies_are_passed_over(tmp_path, whole):
    rewrite(whole, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert load(tmp_path)[-1].done == whole.stat().st_size


def test_header_of_many_experts_is_not_parsed_for_each_of_them(tmp_path):
    model = random_model("qwen3_moe", num_experts=200, moe_intermediate_size=2)
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "model.safetensors")) > 1200
    with mock.patch.object(
        safetensors_files, "safe_open", wraps=safetensors_files.safe_open
    ) as opened:
        load(tmp_path)
    assert opened.call_count < 150

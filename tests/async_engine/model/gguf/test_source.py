"""A GGUF file gives the logits of the checkpoint that it was made from, or one clear line."""

import os

import gguf
import numpy as np
import pytest

from headrace.errors import LoadError
from headrace.model.config import read_config
from headrace.model.families import FAMILIES
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.source import warn_of_widening
from headrace.model.pieces import MatrixReader
from tests.support.devices import all_logits, open_backend, random_tokens, read_model, row_errors
from tests.support.gguf_files import ARCHITECTURES, Type, converted, read_gguf, write_gguf
from tests.support.models import TINY, random_model
from tests.support.samplers import RUNNABLE_SETS

TOKENS = random_tokens(40, TINY["vocab_size"])
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1, 2, 3, 5, 8, 13.0]}
_GEMMA = {"query_pre_attn_scalar": TINY["head_dim"]}
# With three value heads to a key head, their permutation is not its own inverse.
_QWEN3_5 = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
# A file cannot hold most of these, so they are as in the real models.
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"sliding_window": None, "head_dim": 8},
    "mixtral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 32.0} | ORIGINAL},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "layer_types": None, "rope_local_base_freq": 100.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"rope_scaling": LONGROPE} | ORIGINAL,
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "gpt_oss": {"swiglu_limit": 7.0, "intermediate_size": 32},
}


def logits(model, source):
    with open_backend("reference", model, source) as run:
        return all_logits(run, [TOKENS])[0]


def assert_same(one, other):
    assert row_errors(logits(*one), logits(*other)).max() < 1e-4


def saved(folder, family, **settings):
    random_model(family, **SETTINGS.get(family, {}) | settings).save_pretrained(folder)
    return converted(folder)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_only_ministral_has_no_architecture():
    assert FAMILIES.keys() - ARCHITECTURES.keys() == {"ministral"}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_file_computes_what_its_checkpoint_does(path, family):
    write_gguf(path, *saved(path.parent, family))
    # Phi-3 takes its long factors only for a context that is longer than its original one.
    checkpoint = read_config(path.parent, 100), read_model(path.parent)[1]

    assert_same(read_gguf(path, 100), checkpoint)


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_their_queries_by_the_hidden_size(path, family, layers):
    metadata, tensors = saved(path.parent, family, head_dim=8)
    metadata[f"{ARCHITECTURES[family]}.block_count"] = layers
    for name, values in list(tensors.items()):
        tensors |= {name.replace("blk.0.", f"blk.{index}."): values for index in range(layers)}

    model, _ = read_gguf(write_gguf(path, metadata, tensors))
    assert model.layers[0].mixer.scale == (64 / 4) ** -0.5


@pytest.mark.parametrize(
    ("family", "joined", "parts"),
    [
        ("llama", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3_5_text", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3_5_text", "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen3_5_text", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("qwen3_5_moe_text", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_fused_tensors_are_taken_apart(path, family, joined, parts):
    metadata, tensors = saved(path.parent, family)
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        apart = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], joined)] = np.concatenate(apart, int("exps" in joined))

    assert any(joined in name for name in tensors)
    assert_same(read_gguf(write_gguf(path, metadata, tensors)), read_model(path.parent))


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", Type.Q4_1), ("qwen3_5_text", Type.Q5_0), ("gpt_oss", Type.MXFP4)],
)
def test_quantized_weights_keep_their_form_and_their_values(path, family, kind):
    metadata, tensors = saved(path.parent, family)
    write_gguf(path, metadata, tensors, lambda name: Type.Q8_0 if "attn_v" in name else kind)
    exact = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in read_back(path)}
    model, source = read_gguf(path)

    assert all(
        piece.scheme
        for matrix in (model.embedding, model.layers[0].mixer.input, model.layers[0].mixer.output)
        for piece in MatrixReader(matrix, source, int8=False).pieces
    )
    assert_same((model, source), read_gguf(write_gguf(path.with_stem("exact"), metadata, exact)))
    logits = []
    for device in (RUNNABLE_SETS[0], "reference"):
        with open_backend(device, *read_gguf(path)) as run:
            logits += all_logits(run, [TOKENS])
    # The native kernels round their inputs, which may also give a token other experts.
    assert row_errors(*logits).median() < 0.05


def test_another_type_is_widened_with_one_warning(path, caplog):
    metadata, tensors = saved(path.parent, "llama", intermediate_size=256)
    write_gguf(path, metadata, tensors, lambda _: Type.TQ2_0)
    exact = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in read_back(path)}

    assert_same(read_gguf(path), read_gguf(write_gguf(path.with_stem("exact"), metadata, exact)))
    warn_of_widening(GgufFile(path))
    [warning] = [record.getMessage() for record in caplog.records if record.name == "headrace"]
    assert "TQ2_0 are widened, from 0.0 MB to 0.1 MB" in warning


def read_back(path):
    return gguf.GGUFReader(path).tensors


def test_a_layer_that_only_drafts_is_left_out(path):
    metadata, tensors = saved(path.parent, "qwen3_5_text")
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"].append(False)
    tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]

    assert_same(read_gguf(write_gguf(path, metadata, tensors)), read_model(path.parent))


def test_a_split_model_is_read_from_any_of_its_files_with_progress(path, tiny_llama):
    metadata, tensors = converted(tiny_llama)
    write_gguf(path, metadata, tensors, split_max_tensors=8)
    first, second, third = sorted(path.parent.glob("*.gguf"))
    reports = []

    assert_same(read_gguf(second, report=reports.append), read_model(tiny_llama))
    done, size = [report.done for report in reports], sum(each.nbytes for each in tensors.values())
    assert done == sorted(done)
    assert done[0] < size / 2
    assert done[-1] == reports[-1].total == size

    third.write_bytes(second.read_bytes())
    with pytest.raises(LoadError, match="have 16 tensors and not 21"):
        read_gguf(first)
    third.unlink()
    with pytest.raises(LoadError, match=r"cannot read .*model-00003-of-00003\.gguf: No such"):
        read_gguf(first)
    with pytest.raises(LoadError, match="is one of 3 files"):
        read_gguf(first.rename(path))


def test_a_file_that_shrinks_while_it_loads_says_so(path, tiny_llama):
    opened = read_gguf(write_gguf(path, *converted(tiny_llama)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(LoadError, match="was cut off while it was loading"):
        logits(*opened)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.1.ffn_down.weight": None}, "lacks the tensor blk.1.ffn_down.weight"),
        ({"output_norm.weight": None}, "lacks the tensor output_norm.weight"),
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"blk.1.attn_k.weight": (64, 32)}, r"attn_k.weight has shape \(64, 32\).* \(32, 64\)"),
        ({"output_norm.weight": (64, 1)}, "output_norm.weight has shape"),
        ({"rope_freqs.weight": (3,)}, r"rope_freqs.weight has shape \(3,\)"),
        ({"rope_other.weight": (3,)}, "holds rope_other.weight"),
        ({"blk.1.attn_gate.weight": (4, 64)}, "holds blk.1.attn_gate.weight"),
        ({"llama.block_count": 1}, "holds blk.1."),
        ({"llama.block_count": 4000}, "lacks the tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 2**31 - 1}, "llama.block_count is 2147483647"),
        ({"llama.embedding_length": 2**24}, "token_embd.weight has shape"),
        ({"llama.embedding_length": "wide"}, "llama.embedding_length is .*got `str`"),
        ({"llama.attention.head_count": 0}, "num_attention_heads must be positive"),
        ({"llama.attention.head_count_kv": [2]}, "head_count_kv is"),
        ({"llama.context_length": None}, "lacks the setting llama.context_length"),
        ({"llama.expert_count": 4000, "llama.expert_used_count": 1}, "lacks .*ffn_gate_inp"),
        ({"llama.rope.scaling.type": "novel"}, "llama.rope.scaling.type is .*'novel'"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*safetensors"),
        ({"general.type": "adapter"}, "holds no model"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_before_any_weight_is_read(
    path, tiny_llama, changes, message
):
    metadata, tensors = converted(tiny_llama)
    for name, value in changes.items():
        changed = tensors if name.endswith(".weight") else metadata
        changed[name] = np.ones(value, np.float32) if isinstance(value, tuple) else value
        if value is None:
            del changed[name]
    with pytest.raises(LoadError, match=rf"^{path}.*{message}.*\Z"):
        read_gguf(write_gguf(path, metadata, tensors), report=pytest.fail)

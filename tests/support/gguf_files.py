"""GGUF files of tiny models, written by the gguf package with the changes that llama.cpp makes."""

import json
import math
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from headrace.model.config import describe
from headrace.model.gguf.config import config_of
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.source import GgufTensors
from tests.support.tokenizers import INSTRUCT_TEMPLATE, sentencepiece_backend

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma2", "phi3", "smollm3", "lfm2")},
    **{name: name for name in ("granite", "granitemoe")},
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def write_gguf(path, metadata, tensors, types=lambda name: Type.F32, **writer_options):
    """`types` says how each matrix is stored, if its rows are whole blocks of that type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **writer_options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = types(name) if values.ndim > 1 else Type.F32
        kind = Type.F32 if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path, context_length=None, report=lambda _: None):
    file = GgufFile(path)
    config = config_of(file)
    model = describe(file.path, config, context_length)
    return model, GgufTensors(file, config, model, report)


def sentencepiece_metadata():
    """The tokenizer that `save_model` gives a folder, padded to the size of a tiny model."""
    vocab = sentencepiece_backend().get_vocab()
    tokens = sorted(vocab, key=vocab.get)
    kinds = [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259) + [5] * (400 - len(tokens))
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), 400)],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.scores": [-float(index) for index in range(400)],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": INSTRUCT_TEMPLATE,
    }


def converted(folder):
    """The metadata and the tensors of a saved model."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    for name, values in _with_stacked_experts(load_file(folder / "model.safetensors"), config):
        values = _changed(architecture, config, name, values.float())
        tensors[_stored_name(names, name)] = values.numpy()
    settings = _settings(architecture, config, tensors)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return {"general.architecture": architecture} | metadata | sentencepiece_metadata(), tensors


def _stored_name(names, name):
    name = name.replace("dt_bias", "dt_proj.bias")
    name = re.sub(r"(sinks|layer_scalar|experts\.(gate_up|down)_proj)$", r"\1.weight", name)
    name = name.replace("router.scale", "router.proj.scale")
    name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
    return name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias", ".scale"))


def _with_stacked_experts(tensors, config):
    stacks = {}
    for name, values in tensors.items():
        at = "blk." + "".join(name.split(".")[2:3])
        if found := re.search(r"experts\.(\d+)\.(\w+?)(_proj)?\.weight", name):
            kind = {"w1": "gate", "w3": "up", "w2": "down"}.get(found[2], found[2])
            stacks.setdefault(f"{at}.ffn_{kind}_exps.weight", {})[int(found[1])] = values
        elif name.endswith("input_linear.weight"):
            for kind, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
                yield f"{at}.ffn_{kind}_exps.weight", half
        elif config["model_type"] == "gpt_oss" and ".experts." in name:
            ending, values = ("bias", values) if "bias" in name else ("weight", values.mT)
            if "down" in name:
                yield f"{at}.ffn_down_exps.{ending}", values
            else:
                yield f"{at}.ffn_gate_exps.{ending}", values[:, 0::2]
                yield f"{at}.ffn_up_exps.{ending}", values[:, 1::2]
        else:
            yield name, values
    for name, experts in stacks.items():
        yield name, torch.stack([experts[index] for index in sorted(experts)])


def _changed(architecture, config, name, values):
    if re.search(r"\.[qk]_proj", name) and re.match("llama|mistral|granite|smollm", architecture):
        halves = values.unflatten(0, (-1, 2, config["head_dim"] // 2))
        return halves.transpose(1, 2).flatten(0, 2)
    if re.search(r"conv(1d)?\.weight|shared_expert_gate", name):
        values = values.squeeze()
    if ".linear_attn." in name:
        return _with_tiled_value_heads(config, name, -values.exp() if "A_log" in name else values)
    is_shifted = name.endswith("norm.weight") and re.match("gemma[23]|qwen35", architecture)
    return values + 1 if is_shifted else values


def _with_tiled_value_heads(config, name, values):
    if ".norm." in name:
        return values
    if "out_proj" in name:
        return _with_tiled_value_heads(config, "in_proj_z", values.T).T
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    width = config["linear_value_head_dim"] if re.search("qkv|_z|conv", name) else 1
    before, grouped = values[: -heads * width], values[-heads * width :]
    tiled = grouped.unflatten(0, (keys, -1, width)).transpose(0, 1).flatten(0, 2)
    return torch.cat([before, tiled])


def _settings(architecture, config, tensors):
    """This adds the ropes' factors to `tensors`."""
    ropes, kinds, head_dim = (
        config["rope_parameters"],
        config.get("layer_types"),
        config["head_dim"],
    )
    rope = ropes.get("full_attention", ropes)
    given = config | rope
    settings = {key: given[name] for name, key in _SETTINGS.items() if given.get(name) is not None}
    settings["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if "sliding_attention" in ropes:
        settings["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    match rope["rope_type"]:
        case "linear" | "yarn" as kind:
            settings["rope.scaling.type"] = kind
        case "llama3":
            del settings["rope.scaling.factor"]
            tensors["rope_freqs.weight"] = _llama3_factors(rope, head_dim)
        case "longrope":
            for kind in ("short", "long"):
                tensors[f"rope_factors_{kind}.weight"] = np.float32(rope[f"{kind}_factor"])
            original = rope["original_max_position_embeddings"]
            growth = math.log(config["max_position_embeddings"] / original, original)
            settings["rope.scaling.attn_factor"] = math.sqrt(1 + growth)
    if architecture == "lfm2":
        heads = config["num_key_value_heads"]
        settings["attention.head_count_kv"] = [heads * (kind != "conv") for kind in kinds]
        settings["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    elif architecture.startswith("qwen35"):
        settings["ssm.inner_size"] = tensors["blk.0.ssm_out.weight"].shape[1]
        settings["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    elif architecture == "gemma4":
        layers = [f"blk.{index}" for index in range(len(kinds))]
        wide = len(tensors["blk.1.attn_q_norm.weight"])
        tensors["rope_freqs.weight"] = np.float32([1] * (wide // 8) + [1e30] * (wide * 3 // 8))
        heads = [len(tensors["blk.0.attn_k.weight"]) // head_dim]
        heads += [len(tensors["blk.1.attn_k.weight"]) // wide]
        settings |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
            "attention.head_count_kv": heads * (len(kinds) // 2),
            "attention.key_length": wide,
            "attention.key_length_swa": head_dim,
            "rope.dimension_count": wide,
            "feed_forward_length": [len(tensors[f"{at}.ffn_up.weight"]) for at in layers],
        }
    return settings


def _llama3_factors(rope, head_dim):
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    bounds = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.float32(1 / np.interp(turns, bounds, (1 / rope["factor"], 1)))

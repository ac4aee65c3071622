"""A tokenizer that is built from a GGUF file gives the ids of the one that was converted."""

import json
import random

import pytest
import tokenizers
from transformers import Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from headrace.chat.tokenizer import Tokenizer
from headrace.errors import LoadError
from headrace.model.generation_config import gguf_generation_config
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.pre_tokenizers import WORD_RULES
from tests.support import SMOLLM
from tests.support.families import byte_level_backend
from tests.support.gguf_files import sentencepiece_metadata, write_gguf
from tests.support.tokenizers import hub_tokenizer_folder

_PARTS = [*"  \n\t\r'sSZé1230.,/<|>中😀\u0301²\0", "'LL", " hello", "ing", "<|im_end|>", "</s>"]
_RANDOM = random.Random(0)
AWKWARD = ["", *("".join(_RANDOM.choices(_PARTS, k=20)) for _ in range(300))]


@pytest.fixture
def written(tmp_path):
    def write(metadata):
        metadata = {"general.architecture": "llama"} | metadata
        kept = {key: value for key, value in metadata.items() if value is not None}
        return write_gguf(tmp_path / "vocabulary.gguf", kept, {})

    return write


def byte_level_metadata(backend, pre):
    vocab, added = backend.get_vocab(), backend.get_added_tokens_decoder()
    merges = json.loads(backend.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": [
            (3 if added[index].special else 4) if index in added else 1
            for index in range(len(vocab))
        ],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
    }


def assert_same_ids(ours, original):
    assert [ours.encode(text) for text in AWKWARD] == [
        original.encode(text).ids for text in AWKWARD
    ]


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(written):
    original = tokenizers.Tokenizer.from_file(str(hub_tokenizer_folder(SMOLLM) / "tokenizer.json"))
    assert_same_ids(Tokenizer.load(written(byte_level_metadata(original, "smollm"))), original)


@pytest.mark.parametrize(("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwens_text_is_composed_and_cut_as_transformers_does(written, pre, kind):
    backend = byte_level_backend(("ĠĠĠ", "12", "'s", "Ã©Ì", "ZÌ", ".Ċ", "'LL", "Ġhello"))
    saved = json.loads(backend.to_str())["model"]
    original = kind(saved["vocab"], list(map(tuple, saved["merges"]))).backend_tokenizer
    assert_same_ids(Tokenizer.load(written(byte_level_metadata(original, pre))), original)


def test_llama_3s_text_is_cut_as_transformers_does():
    pattern = tokenizers.Regex(TikTokenConverter().pattern)
    split = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    for text in AWKWARD:
        ours = WORD_RULES["llama-bpe"].pre_tokenizer().pre_tokenize_str(text)
        assert [span for _, span in ours] == [span for _, span in split.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["camel", "Case's", " ", "123", "4", ".\n/", "x"]),
        ("tekken", ["camel", "Case", "'s", " ", "1", "2", "3", "4", ".\n/", "x"]),
    ],
)
def test_words_are_cut_where_their_case_changes(pre, words):
    text = "".join(words)
    spans = [span for _, span in WORD_RULES[pre].pre_tokenizer().pre_tokenize_str(text)]
    assert [text[start:end] for start, end in spans] == words


@pytest.mark.parametrize(("architecture", "count"), [("llama", 2), ("granite", 3)])
def test_granite_does_not_cut_at_digits_as_its_namesake_does(written, architecture, count):
    metadata = byte_level_metadata(byte_level_backend(["ĠĠ"]), "refact")
    tokenizer = Tokenizer.load(written(metadata | {"general.architecture": architecture}))
    assert len(tokenizer.encode("  1")) == count


@pytest.mark.parametrize("scores", [{}, {"tokenizer.ggml.scores": [-1000.0] * 400}])
def test_sentencepiece_gives_the_ids_and_the_chats_of_its_folder(written, tiny_llama, scores):
    ours = Tokenizer.load(written(sentencepiece_metadata() | scores))
    original, chat = Tokenizer.load(tiny_llama), [{"role": "user", "content": "hello </s>"}]

    for text in AWKWARD:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == original.decode(ours.encode(text))
    assert ours.encode_chat(chat) == original.encode_chat(chat)
    assert (ours.size, ours.special_ids) == (original.size, original.special_ids)


def pieces(written, text, metadata):
    tokens = ["<s>", "<|end|>", "▁▁", "▁", "a", "b", "c", "ab", "bc"]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3, 4, 1, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0] * 7 + [-2.0, -1.0],
        "tokenizer.ggml.bos_token_id": 0,
    } | metadata
    return [tokens[index] for index in Tokenizer.load(written(metadata)).encode(text)]


@pytest.mark.parametrize(
    ("text", "metadata", "expected"),
    [
        ("abc", {}, "<s>,▁,a,bc"),
        ("a", {"tokenizer.ggml.add_bos_token": False}, "▁,a"),
        ("a   b", {"tokenizer.ggml.add_space_prefix": False}, "<s>,a,▁▁,▁,b"),
        ("<|end|>a", {}, "<s>,<|end|>,a"),
        ("<|end|>\na", {"general.architecture": "phi3"}, "<s>,<|end|>,▁,a"),
        ("abc", {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a b"]}, "<s>,ab,c"),
    ],
)
def test_scores_and_settings_decide_the_pieces(written, text, metadata, expected):
    assert pieces(written, text, metadata) == expected.split(",")


def test_a_template_for_tools_is_kept_beside_the_default(written):
    templates = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    tokenizer = Tokenizer.load(written(sentencepiece_metadata() | templates))
    assert tokenizer.info()["chat_template"] == {"default": "a", "tool_use": "b"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "unknown pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": "default"}, "unknown pre-tokenizer 'default'"),
        ({"tokenizer.ggml.pre": None}, "no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "unknown tokenizer 'rwkv'"),
        ({"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}, "no vocabulary"),
        ({"tokenizer.ggml.merges": ["not there"]}, "no usable tokenizer"),
        ({"tokenizer.ggml.merges": ["h x"]}, "no usable tokenizer"),
    ],
)
def test_a_tokenizer_is_never_guessed(written, changes, message):
    with pytest.raises(LoadError, match=rf"{message}.*give --tokenizer.*\Z"):
        Tokenizer.load(written(byte_level_metadata(byte_level_backend(), "gpt-2") | changes))


@pytest.mark.parametrize(
    ("tokens", "kinds", "ends"),
    [
        (["a", "<|eot_id|>", "<|end|>", "<eos>", "</s>"], [3, 3, 3, 1, 4], {0, 1, 2}),
        (["a", "<|end|>", "<|return|>", "<|call|>"], [3, 3, 3, 3], {0, 2, 3}),
    ],
)
def test_end_tokens_and_sampling_defaults_come_from_the_file(written, tokens, kinds, ends):
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.eos_token_id": 0,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    defaults, found = gguf_generation_config(GgufFile(written(metadata)))
    assert (found, defaults.temperature, defaults.top_k, defaults.top_p) == (ends, 0.6, 20, None)

import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import AutoTokenizer

from headrace import InvalidRequest, LoadError
from headrace.chat.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece_backend

texts = st.lists(
    st.text(max_size=6) | st.sampled_from([" ", " hello", " .", "🦦", "</s>", "<|im_end|>"])
).map("".join)


def test_size_and_eos(gpt2, smollm):
    assert (gpt2.size, gpt2.eos_token_id) == (50257, 50256)
    assert (smollm.size, smollm.eos_token_id) == (49152, 2)


@given(text=texts, skip=st.booleans())
def test_encode_and_decode_equal_transformers(with_oracle, text, skip):
    tokenizer, oracle = with_oracle
    token_ids = tokenizer.encode(text)
    assert token_ids == oracle.encode(text)
    assert tokenizer.decode(token_ids, skip) == oracle.decode(
        token_ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False
    )


def test_every_token_decodes_as_in_transformers(with_oracle):
    tokenizer, oracle = with_oracle
    alone = [[token_id] for token_id in range(tokenizer.size)]
    expected = oracle.backend_tokenizer.decode_batch(alone, skip_special_tokens=False)
    assert [tokenizer.decode(ids, skip_special_tokens=False) for ids in alone] == expected


@pytest.mark.parametrize(
    "decoder",
    [
        decoders.Metaspace(prepend_scheme="always"),
        decoders.Metaspace(prepend_scheme="never"),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]),
    ],
)
def test_other_sentencepiece_decoders_equal_transformers(build, tmp_path, decoder):
    backend = sentencepiece_backend()
    backend.decoder = decoder
    tokenizer = build(backend)
    token_ids = tokenizer.encode("hello  wörld")
    expected = AutoTokenizer.from_pretrained(tmp_path).decode(token_ids, skip_special_tokens=True)
    assert tokenizer.decode(token_ids) == expected


def test_added_token_outside_the_byte_alphabet_is_plain_text(build):
    backend = sentencepiece_backend()
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["<思 考>"])
    tokenizer = build(backend)
    assert tokenizer.decode([tokenizer.size - 1]) == "<思 考>"


def test_a_prompt_has_one_bos_whether_or_not_it_writes_one(pieces):
    for prompt in ("hello", "<s>hello"):
        token_ids = pieces.encode(prompt)
        assert token_ids[0] == 1
        assert token_ids.count(1) == 1


def test_a_tokenizer_that_adds_no_bos_keeps_those_written(gpt2):
    assert gpt2.encode("<|endoftext|><|endoftext|>a") == [50256, 50256, 64]


@pytest.mark.parametrize("prompt", ["a", "hello world " * 20])
def test_saved_truncation_and_padding_are_ignored(build, pieces, prompt):
    backend = sentencepiece_backend()
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    assert build(backend).encode(prompt) == pieces.encode(prompt)


def test_lone_surrogate_is_refused(gpt2):
    with pytest.raises(InvalidRequest, match=r"U\+D800") as refusal:
        gpt2.encode("a\ud800")
    assert refusal.value.param == "prompt"


def test_other_threads_run_while_a_long_prompt_is_encoded(gpt2):
    gate, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=gate.wait)
    other.start()
    deadline = time.monotonic() + 30  # It only turns a hang into a failure.
    sys.setswitchinterval(1000)  # The other thread now runs only if this one gives up the GIL.
    try:
        gate.set()
        while other in threading.enumerate():
            assert len(gpt2.encode("some more words " * 5000)) == 15_001
            assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)


def test_labels_that_print_alike_keep_their_own_bytes(gpt2):
    assert gpt2.label(109) == ("\ufffd", bytes([177]))
    assert gpt2.label(119) == ("\ufffd", bytes([187]))
    assert gpt2.label(50256) == ("<|endoftext|>", b"<|endoftext|>")


def test_a_sentencepiece_label_keeps_its_space(pieces):
    assert pieces.label(pieces.encode("hello")[1]) == (" hello", b" hello")


@pytest.mark.parametrize("token_id", [-1, 50300, 2**40])
def test_an_id_with_no_token_has_no_bytes(gpt2, token_id):
    assert gpt2.token_bytes(token_id) == b""


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config.json": '{"model_type": "qwen2"}'},
        {"config.json": '{"model_type": "llama"}'},
        {"config.json": '{"model_type": "llama"}', "tokenizer.json": '{"model": '},
        {"tokenizer_config.json": '{"tokenizer_class": "ByT5Tokenizer"}'},
    ],
)
def test_missing_or_broken_tokenizer_says_what_to_do_in_one_line(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(LoadError, match=r"\A.*put the model's tokenizer\.json.*\Z"):
        Tokenizer.load(tmp_path)


def test_missing_folder_is_refused(tmp_path):
    with pytest.raises(LoadError, match="no folder"):
        Tokenizer.load(tmp_path / "absent")


@pytest.mark.parametrize(("decoder", "name"), [(decoders.WordPiece(), "WordPiece"), (None, "none")])
def test_unsupported_decoder_is_refused_by_name(build, decoder, name):
    backend = sentencepiece_backend()
    backend.decoder = decoder
    with pytest.raises(LoadError, match=name):
        build(backend)

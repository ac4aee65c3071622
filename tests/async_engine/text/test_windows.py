"""A long text gets the ids of the whole, though the tokenizer sees only a window at a time."""

import random
import threading
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, processors, trainers
from tokenizers import normalizers as normal
from tokenizers import pre_tokenizers as split
from transformers import TokenizersBackend

from headrace.chat.tokenizer import Tokenizer
from headrace.model.gguf.pre_tokenizers import WORD_RULES
from headrace.text import codec, windows
from headrace.text.spelling import ByteLevel
from tests.support.chats import user
from tests.support.tokenizers import INSTRUCT_TEMPLATE, sentencepiece_backend

WINDOW, REACH = 256, 32
ATOMS = [
    *"aAb1 \n\t!/'中é🦦\x04",
    "e\u0301",
    "\u0323",
    "'ll",
    " the",
    "\r\n",
    "</s>",
    "<L>",
    "<R>",
    "<W>",
]
PROSE = "It's 12345 o'clock in the café,\n\n  中文。 " * 60


def awkward_text(seed, longest_run):
    choose = random.Random(seed)
    runs = [1] * 40 + [2, 3, 7, 40, longest_run]
    return "".join(choose.choice(ATOMS) * choose.choice(runs) for _ in range(150))


@cache
def trained_model():
    """Its merges cross the ends of words, so any other division gives other ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = split.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>"],
        initial_alphabet=split.ByteLevel.alphabet(),
        max_token_length=12,
        show_progress=False,
    )
    backend.train_from_iterator([awkward_text(seed, 9) for seed in range(30)], trainer)
    return backend.to_str()


def byte_level(splitter, normalizer=None, after=None, lacking=None, whole_words=False):
    saved = trained_model()
    if lacking:
        saved = saved.replace(lacking, "\u0999")
    backend = tokenizers.Tokenizer.from_str(saved)
    backend.pre_tokenizer, backend.normalizer, backend.post_processor = splitter, normalizer, after
    backend.model.ignore_merges, backend.decoder = whole_words, decoders.ByteLevel()
    return backend


def by_rules(name):
    rules = WORD_RULES[name]
    normalizer = normal.NFC() if rules.composes else None
    return byte_level(rules.pre_tokenizer(), normalizer, whole_words=rules.whole_words)


def by_spaces(splitter, normalizer=None):
    backend = sentencepiece_backend(("▁the", "▁▁▁", "aaa", "aA", "a▁b", "!▁", "bb"))
    backend.pre_tokenizer, backend.normalizer = splitter, normalizer
    return backend


def framed(template):
    after = processors.TemplateProcessing(template, special_tokens=[("<s>", 0)])
    return byte_level(split.ByteLevel(), after=after)


def by_pattern(pattern):
    steps = [split.Split(Regex(pattern), "isolated"), split.ByteLevel(False, use_regex=False)]
    return byte_level(split.Sequence(steps))


MARK_SPACES = normal.Replace(" ", "▁")
LOCAL = {
    **{
        name: lambda name=name: by_rules(name)
        for name in {r: n for n, r in WORD_RULES.items()}.values()
    },
    "trimmed offsets": lambda: byte_level(split.ByteLevel(), after=processors.ByteLevel()),
    "a lacking byte": lambda: byte_level(split.ByteLevel(False), lacking="Ą"),
    "tokens at both ends": lambda: framed("<s> $A <s>"),
    "one word": lambda: by_spaces(split.Metaspace(prepend_scheme="first", split=False)),
    "words at spaces": lambda: by_spaces(split.Metaspace()),
    "llama 2": lambda: by_spaces(None, normal.Sequence([normal.Prepend("▁"), MARK_SPACES])),
    "gemma": lambda: by_spaces(split.Split(" ", "merged_with_previous"), MARK_SPACES),
}
OTHERS = {
    "looks far ahead": lambda: by_pattern(r"a(?=[\s\S]{300}b)|\s+"),
    "replaces far ahead": lambda: by_spaces(None, normal.Replace(Regex(r"a(?=[\s\S]{300}b)"), "A")),
    "repeats the text": lambda: framed("$A <s> $A"),
}


def tokenizer_of(backend):
    backend.add_special_tokens(["</s>", AddedToken("<L>", lstrip=True)])
    backend.add_tokens([AddedToken("<R>", rstrip=True), AddedToken("<W>", single_word=True)])
    source = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    source.chat_template = INSTRUCT_TEMPLATE
    source.backend_tokenizer.post_processor = backend.post_processor
    return Tokenizer(source)


def use_small_windows(monkeypatch):
    """Returns a list that gains the length of each text that is worked on whole."""
    whole, turn_for = [], windows.turn_for
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", WINDOW)
    monkeypatch.setattr(windows, "LONG_CHARACTERS", WINDOW)
    monkeypatch.setattr(windows, "REACH", REACH)
    monkeypatch.setattr("headrace.chat.quoting._PART_CHARACTERS", 50)
    for module in (windows, codec):
        monkeypatch.setattr(
            module, "turn_for", lambda text: whole.append(len(text)) or turn_for(text)
        )
    return whole


def readings(tokenizer, text):
    return tokenizer.encode(text), tokenizer.encode_chat([user(text), user("<s>")])


@pytest.mark.parametrize("kind", LOCAL | OTHERS)
def test_ids_are_those_of_the_whole_text(kind, monkeypatch):
    tokenizer = tokenizer_of((LOCAL | OTHERS)[kind]())
    texts = [awkward_text(seed, run) for seed, run in enumerate([50, 50, 100, 300])]
    expected = [readings(tokenizer, text) for text in texts]

    use_small_windows(monkeypatch)

    assert [readings(tokenizer, text) for text in texts] == expected


@pytest.mark.parametrize("kind", LOCAL)
def test_a_known_tokenizer_never_sees_a_long_text_whole(kind, monkeypatch):
    tokenizer = tokenizer_of(LOCAL[kind]())
    texts = [PROSE[:900], *(unit * 600 for unit in "a1!")]
    expected = [readings(tokenizer, text) for text in texts]

    whole = use_small_windows(monkeypatch)

    assert [readings(tokenizer, text) for text in texts] == expected
    assert whole == []


@pytest.mark.parametrize(
    ("kind", "units"),
    [
        ("refact", [" ", "\n", " \n\t", "\x7f", "\u0323"]),
        ("gemma", [" ", "\n", "\x7f", "\u0323"]),
        ("lfm2", [" ", "\t"]),
        ("deepseek-r1-qwen", [" ", "\t"]),
    ],
    ids=range(4),
)
def test_runs_that_their_far_end_cannot_change_are_not_seen_whole(kind, units, monkeypatch):
    tokenizer = tokenizer_of(LOCAL[kind]())
    texts = [f"a{unit * 900}\n!" for unit in units]
    expected = [tokenizer.encode(text) for text in texts]

    whole = use_small_windows(monkeypatch)

    assert ([tokenizer.encode(text) for text in texts], whole) == (expected, [])


@pytest.mark.parametrize(
    ("kind", "merge", "ending"),
    [
        ("llama3", "\n ", "a\n" + " " * 900 + "\n"),
        ("llama3", "\n ", "!" + "\n" * 900 + " \n"),
        ("llama3", "\n ", " " * 900 + "<L>"),
        ("gpt-2", "\n ", " " * 900 + "<L>"),
        ("tekken", "中A", " 中" + "A" * 900 + "b"),
        ("tekken", "中A", "a" + "中" * 900 + "Ab"),
        ("tekken", "/!", "!\n" + "/" * 900 + "!"),
    ],
    ids=range(7),
)
def test_a_run_is_divided_as_its_far_end_decides(kind, merge, ending, monkeypatch):
    """The one merge shows whether its two sides fell into the same word."""
    spelled = ByteLevel().spell(merge)
    pair = spelled[-2], spelled[-1]
    tokens = ["<s>", *split.ByteLevel.alphabet(), "".join(pair)]
    backend = by_rules(kind)
    backend.model = models.BPE({token: index for index, token in enumerate(tokens)}, [pair])
    tokenizer = tokenizer_of(backend)
    expected = tokenizer.encode(PROSE + ending)

    use_small_windows(monkeypatch)

    assert tokenizer.encode(PROSE + ending) == expected


def test_a_byte_without_a_token_does_not_shift_a_seam(monkeypatch):
    tokenizer = tokenizer_of(LOCAL["a lacking byte"]())
    text = PROSE + "!" * 300 + "\x04" * 4 + "!" * 900
    expected = tokenizer.encode(text)

    use_small_windows(monkeypatch)

    assert tokenizer.encode(text) == expected


def test_real_tokenizers_at_the_real_sizes(with_oracle, monkeypatch):
    tokenizer, oracle = with_oracle
    text = (PROSE * 200)[: windows.LONG_CHARACTERS + 1]
    monkeypatch.setattr(windows, "turn_for", None)
    assert tokenizer.encode(text) == oracle.encode(text)


def test_whole_texts_of_a_like_size_take_turns_and_hold_up_no_others(monkeypatch):
    tokenizer = tokenizer_of(OTHERS["looks far ahead"]())
    whole = use_small_windows(monkeypatch)
    twin = threading.Thread(target=tokenizer.encode, args=(PROSE,))

    with windows.turn_for(PROSE):
        twin.start()
        assert tokenizer.encode(PROSE * 4)
        assert tokenizer.encode(PROSE[: len(PROSE) // 4])
        twin.join(0.1)
        assert (twin.is_alive(), whole.count(len(PROSE))) == (True, 2)
    twin.join()


def test_decoding_is_the_same_wherever_the_pieces_end(pieces, monkeypatch):
    token_ids = [1, *pieces.encode(" hello 🦦 é hello")[:-3], 3 + 0xF0]
    expected = pieces.decode(token_ids)
    monkeypatch.setattr(codec, "_TOKENS_PER_PIECE", 1)
    assert pieces.decode(token_ids) == expected

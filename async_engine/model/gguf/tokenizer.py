"""The tokenizer and chat templates that a GGUF file was made from."""

from typing import Any, Literal

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from headrace.errors import LoadError
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.pre_tokenizers import WORD_RULES
from headrace.model.gguf.vocabulary import TokenKind, Vocabulary

_ADVICE = "give --tokenizer the folder or the Hub model that the file was made from"
_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


class _Built(TokenizersBackend):
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        # As an argument it would be copied through JSON, which takes longer than building it.
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def tokenizer_of(file: GgufFile) -> TokenizersBackend:
    vocabulary = Vocabulary(file)
    if not vocabulary.tokens:
        raise LoadError(f"{file.path} has no vocabulary: {_ADVICE}")
    try:
        backend, adds_bos = _backend(file, vocabulary)
        return _Built(
            backend,
            chat_template=_templates(file),
            add_bos_token=file.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
            add_eos_token=file.get("tokenizer.ggml.add_eos_token", bool, False),
            **{name: vocabulary.text_of(role) for name, role in _ROLES.items()},
        )
    except (LoadError, MemoryError):
        raise
    except Exception as error:  # tokenizers reports a broken vocabulary as a bare Exception.
        reason = " ".join(str(error).split())
        raise LoadError(f"no usable tokenizer in {file.path} ({reason:.200}): {_ADVICE}") from error


def _backend(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """Also whether it adds BOS, should the file not say."""
    kind, words = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "")
    if "gemma4" in (kind, words):
        backend = _with_byte_fallback(vocabulary, _listed_merges(file), "never")
        # The converter demotes some of Gemma 4's special tokens, so that llama.cpp prints them.
        _add_tokens(backend, vocabulary, all_special=kind == "gemma4")
        return backend, True
    if kind == "llama":
        return _sentencepiece(file, vocabulary), True
    if kind != "gpt2":
        raise LoadError(f"{file.path} has the unknown tokenizer {kind!r:.60}: {_ADVICE}")
    # The converter knows a tokenizer by its ids for one text, where Granite and Refact agree.
    if words == "refact" and file.architecture.startswith("granite"):
        words = "gpt-2"
    if words not in WORD_RULES:
        named = f"the unknown pre-tokenizer {words!r:.60}" if words else "no pre-tokenizer"
        raise LoadError(f"{file.path} names {named}: {_ADVICE}")
    rules = WORD_RULES[words]
    backend = Tokenizer(
        models.BPE(_ids(vocabulary), _listed_merges(file), ignore_merges=rules.whole_words)
    )
    if file.get("tokenizer.ggml.normalizer.nfc", bool, rules.composes):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = rules.pre_tokenizer(), decoders.ByteLevel()
    _add_tokens(backend, vocabulary)
    return backend, rules.adds_bos


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary) -> Tokenizer:
    for index, kind in vocabulary.marked.items():
        # These are found in the text as it is. Only newer converters spell them so.
        if kind == TokenKind.USER_DEFINED:
            vocabulary.tokens[index] = vocabulary.tokens[index].replace(_SPACE, " ")
    scheme = "never"
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        schemes = Literal["first", "always", "never"]
        scheme = file.get("tokenizer.ggml.metaspace.prepend_scheme", schemes, "first")
    backend = _with_byte_fallback(vocabulary, _implied_merges(vocabulary), scheme)
    # The file does not say that Phi-3's tags swallow white space, and that a space follows each.
    is_phi = file.architecture == "phi3" and scheme != "never"
    if is_phi:
        steps = [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    _add_tokens(backend, vocabulary, strips=is_phi)
    return backend


def _with_byte_fallback(
    vocabulary: Vocabulary, merges: list[tuple[str, str]], prepend_scheme: str
) -> Tokenizer:
    unknown = vocabulary.text_of("unknown")
    model = models.BPE(
        _ids(vocabulary), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme != "never":
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))


def _listed_merges(file: GgufFile) -> list[tuple[str, str]]:
    merges = file.get("tokenizer.ggml.merges", list[str])
    return [merge.partition(" ")[::2] for merge in merges]


def _implied_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, the one that scores highest first."""
    scores = vocabulary.scores()
    pieces = {
        token: scores[index]
        for index, token in enumerate(vocabulary.tokens)
        if index not in vocabulary.marked
    }
    if len(set(pieces.values())) == 1:
        # Converted from a tokenizer.json, which has no scores. They fall as the ids rise, but that
        # runs of spaces come last.
        pieces = {
            token: -rank if token.strip(_SPACE) else -len(pieces)
            for rank, token in enumerate(pieces)
        }
    merges = [
        (-score, -cut, cut - len(token), token[:cut], token[cut:])
        for token, score in pieces.items()
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    return [merge[3:] for merge in sorted(merges)]


def _add_tokens(
    backend: Tokenizer, vocabulary: Vocabulary, all_special: bool = False, strips: bool = False
) -> None:
    added = []
    for index, kind in vocabulary.marked.items():
        if kind not in (TokenKind.UNUSED, TokenKind.BYTE):
            text = vocabulary.tokens[index]
            special = all_special or kind != TokenKind.USER_DEFINED
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
    backend.add_tokens(added)


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    default: str | None = file.get(_TEMPLATE, str, None)
    named = {
        key.removeprefix(f"{_TEMPLATE}."): file.get(key, str)
        for key in file.metadata
        if key.startswith(f"{_TEMPLATE}.")
    }
    return named | {"default": default} if named and default else named or default

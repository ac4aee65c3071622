"""Tells from a tokenizer's rules whether text far away can change a token.

A tokenizer may hold any regular expression, so only rules that are known here are trusted.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tokenizers

from headrace.text.spelling import ByteLevel

REACH = 1024
"""No token is this many characters long, so the end of a text cannot reach further back."""

_CONTRACTIONS = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"'(?i:[sdmt]|ll|ve|re)")
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (
    *_CONTRACTIONS,
    *(_LEAD + letters for letters in (r"\p{L}+", r"[\p{L}\p{M}]+")),
    *(
        _LEAD + letters + ending
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", f"{_CONTRACTIONS[0]}?")
    ),
    *(r"\p{N}", r"\p{N}{1,3}"),
    *(
        rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{slash}]*"
        for marks in ("", r"\p{M}")
        for slash in ("", "/")
    ),
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)
_KNOWN_PATTERN = re.compile(r"({0})(\|({0}))*".format("|".join(map(re.escape, _WORDS))))
"""Those of Llama 3, Qwen, Mistral, gpt-oss and their kin. None looks behind a word's start."""

_BYTES_OF_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))


@dataclass(frozen=True, slots=True)
class Locality:
    """Where two readings of a text that agree on a few tokens must agree from there on."""

    pattern: str = ""
    """What cuts words. Empty for GPT-2's and SentencePiece's rules, which never look far ahead."""
    composes: bool = False
    lacking: bytes = b""
    """Bytes without a token. One of them puts the offsets in the rest of its word out."""

    def settles(self, before: str, token: str) -> bool:
        """Whether all words up to this token are decided. Some runs are divided by how they end."""
        if not token.isspace():
            return any(map(self._settles_word, token))
        # The patterns end a word at the last line break in a run of whitespace.
        run = before[len(before.rstrip()) :] + token
        return not (self.pattern and ("\n" in run or "\r" in run))

    def _settles_word(self, character: str) -> bool:
        category = unicodedata.category(character)
        if _UPPER in self.pattern and (character == "/" or category in ("Lu", "Lt", "Lm", "Lo")):
            return False
        return category[0] in "LNPS" or not (self.pattern or self.composes)

    def spells(self, text: str) -> bool:
        data = text.encode()
        return not any(byte in data for byte in self.lacking)


def locality_of(backend: tokenizers.Tokenizer, vocabulary: Iterable[str]) -> Locality | None:
    """None for a tokenizer that must see a text whole."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or model.dropout:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    if max(map(len, vocabulary)) >= REACH or not _gives_text_once(backend):
        return None
    normalizers = _steps(backend.normalizer, "normalizers")
    splitters = _steps(backend.pre_tokenizer, "pretokenizers")
    if splitters and splitters[-1]["type"] == "ByteLevel":
        lacking = _lacking(model, lambda byte: [ByteLevel.character_of(byte)])
        # Composing makes new bytes, which might be lacking ones.
        is_plain = not normalizers or (normalizers == [{"type": "NFC"}] and not lacking)
        pattern = _word_pattern(splitters)
        if not is_plain or pattern is None:
            return None
        return Locality(pattern, bool(normalizers), lacking)
    if model.byte_fallback and all(map(_only_marks_spaces, normalizers + splitters)):
        lacking = _lacking(model, lambda byte: [f"<0x{byte:02X}>", chr(byte) * (byte < 0x80)])
        return None if lacking else Locality()
    return None


def _steps(part: Any, name: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    state = json.loads(part.__getstate__())
    return list(state.get(name, [state]))


def _gives_text_once(backend: tokenizers.Tokenizer) -> bool:
    """The template that adds special tokens could also repeat it."""
    steps = _steps(backend.post_processor, "processors")
    parts = [part for step in steps for part in step.get("single", ())]
    return sum("Sequence" in part for part in parts) <= 1 and 0 in backend.encode("a").sequence_ids


def _lacking(model: tokenizers.models.BPE, spellings: Callable[[int], list[str]]) -> bytes:
    return bytes(
        byte
        for byte in _BYTES_OF_UTF8
        if all(model.token_to_id(token) is None for token in spellings(byte))
    )


def _word_pattern(splitters: list[dict[str, Any]]) -> str | None:
    """Empty for GPT-2's, which is built in, and None for an unknown one."""
    match splitters[1:] if splitters[0]["type"] == "Digits" else splitters:
        case [{"type": "ByteLevel"}]:
            return ""
        case [
            {"type": "Split", "pattern": {"Regex": str(pattern)}} as split,
            {"use_regex": False},
        ] if _KNOWN_PATTERN.fullmatch(pattern):
            if (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True)):
                return pattern
    return None


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    """As SentencePiece does."""
    match step:
        case {"type": "Metaspace"} | {"type": "Prepend", "prepend": "▁"}:
            return True
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return True
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
            return True
    return False

"""How byte-level tokenizers cut text into words. A GGUF file holds only a name for that."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


class WordRules(NamedTuple):
    words: tuple[str, ...] = ()
    """Patterns, of which the first that matches wins. With none, they are GPT-2's."""
    digits_first: bool = False
    """Each digit is cut out before the patterns apply."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    composes: bool = False
    """Text is normalized to NFC."""
    adds_bos: bool = False
    """Where the file does not say."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.digits_first:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.words:
            steps.append(pre_tokenizers.Split(Regex("|".join(self.words + _SPACES)), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.words))
        return pre_tokenizers.Sequence(steps)


_GPT4 = (_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _SIGNS)
_GPT4O = (*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_AND_SLASHES)
_QWEN2 = (_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS)
_QWEN35 = (_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = (*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES)

WORD_RULES = {
    name: rules
    for names, rules in {
        ("gpt-2",): WordRules(),
        ("smollm", "starcoder", "refact"): WordRules(digits_first=True),
        ("llama-bpe", "llama3", "llama-v3", "lfm2"): WordRules(
            _GPT4, whole_words=True, adds_bos=True
        ),
        ("smaug-bpe",): WordRules(_GPT4, whole_words=True),
        ("dbrx",): WordRules(_GPT4),
        ("gpt-4o",): WordRules(_GPT4O, whole_words=True),
        ("qwen2", "deepseek-r1-qwen"): WordRules(_QWEN2, composes=True),
        ("qwen35",): WordRules(_QWEN35, composes=True),
        ("tekken", "pixtral"): WordRules(_TEKKEN, whole_words=True, adds_bos=True),
    }.items()
    for name in names
}

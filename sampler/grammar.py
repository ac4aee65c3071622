"""Grammars through llguidance: compiling one, and following it."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from headrace.errors import InvalidRequest
from headrace.sampler.params import SamplingParams

GrammarSource = Mapping[str, Any]
"""An entry of llguidance's list of grammars. With a `name`, Lark can refer to it as `@name`."""

# Verbose errors quote the output so far.
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance would tokenize text that the grammar forces, and so take "</s>" for the special token.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @whole'}
_LONGEST_ERROR = 300


def json_source(schema: Mapping[str, Any], lenient: bool = False) -> GrammarSource:
    """`lenient` passes over keywords that cannot be enforced, and reads `oneOf` as `anyOf`."""
    # Given any more freedom of whitespace, a small model pads for ever.
    options = {"whitespace_pattern": " ", "lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": {**schema, "x-guidance": options}}


def source_of(params: SamplingParams) -> GrammarSource | None:
    if params.json_schema is not None:
        return json_source(params.json_schema)
    if params.json_object:
        return json_source({"type": "object"})
    if params.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(params.regex, use_ascii='dw')}/"}
    if params.choice is not None:
        return {"lark_grammar": "start: " + " | ".join(map(lark_string, params.choice))}
    return None


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer_size: int, vocab_size: int) -> None:
        """The matcher knows all of the tokenizer's ids, and only `vocab_size` have logits."""
        self.matcher = matcher
        self.tokenizer_size = tokenizer_size
        self.vocab_size = vocab_size
        # Kept apart from the matcher, which another thread may be using when these are read.
        self.error: str | None = None
        self.is_complete = False

    def copy(self) -> "Grammar":
        return Grammar(self.matcher.deep_copy(), self.tokenizer_size, self.vocab_size)

    def close(self) -> None:
        """Its sequence has ended. `error` and `is_complete` can still be read."""

    def advance(self, token_id: int) -> None:
        self.matcher.consume_token(token_id)
        self.note_error()
        self.is_complete = not self.error and self.matcher.is_stopped()

    def note_error(self) -> None:
        if self.matcher.is_error():
            self.error = " ".join(self.matcher.get_error().split())[:_LONGEST_ERROR]


class GrammarCompiler:
    def __init__(
        self, tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._obstacle = "it has no end token"
        if eos_token_ids:
            try:
                self._tokenizer = LLTokenizer(tokenizer_json, eos_token=sorted(eos_token_ids))
            except ValueError as error:  # The model is still good for everything else.
                self._obstacle = str(error)

    def is_special(self, token_id: int) -> bool:
        """Whether no text in a grammar matches the token, but only `<[token_id]>`."""
        tokenizer = self._tokenizer
        if tokenizer is None or token_id >= tokenizer.vocab_size:
            return False
        return tokenizer.is_special_token(token_id)

    def compile(self, param: str, whole: GrammarSource, *parts: GrammarSource) -> Grammar:
        """This can take seconds, and frees the GIL meanwhile. A refusal names `param`."""
        if self._tokenizer is None:
            raise InvalidRequest(f"{param} cannot be used on this model: {self._obstacle}", param)
        try:
            text = json.dumps(
                {"grammars": [_ROOT, {**whole, "name": "whole"}, *parts]}, allow_nan=False
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{param} is not JSON: {error}", param) from None
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=_LIMITS)
        # The first mask is the costliest, and shows a grammar that nothing can satisfy.
        matcher.compute_bitmask()
        grammar = Grammar(matcher, self._tokenizer.vocab_size, self._vocab_size)
        grammar.note_error()
        if grammar.error:
            raise InvalidRequest(f"{param} cannot be enforced: {grammar.error}", param)
        return grammar


class Constraint(NamedTuple):
    row: int
    grammar: Grammar
    unwanted: Collection[int]
    """Tokens to ban, unless the grammar leaves nothing else."""

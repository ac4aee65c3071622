"""Grammars through llguidance: compiling one, following it, and masking what it forbids."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.numpy import fill_next_token_bitmask_par

from headrace.errors import InvalidRequest
from headrace.sampler.params import SamplingParams
from headrace.sampler.rows import Masks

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

    def __init__(self, matcher: LLMatcher, words: int) -> None:
        self.matcher = matcher
        self.words = words
        # Kept apart from the matcher, which another thread may be using when these are read.
        self.error: str | None = None
        self.is_complete = False

    def copy(self) -> "Grammar":
        return Grammar(self.matcher.deep_copy(), self.words)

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
        self._words = -(-vocab_size // 32)
        self._tokenizer: LLTokenizer | None = None
        self._obstacle = "it has no end token"
        if eos_token_ids:
            try:
                self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, sorted(eos_token_ids))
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
        grammar = Grammar(matcher, self._words)
        grammar.note_error()
        if grammar.error:
            raise InvalidRequest(f"{param} cannot be enforced: {grammar.error}", param)
        return grammar


class Constraint(NamedTuple):
    row: int
    grammar: Grammar
    unwanted: Collection[int]
    """Tokens to ban, unless the grammar leaves nothing else."""


class MaskMaker:
    def __init__(self, threads: int) -> None:
        self._executor = LLExecutor(threads)

    def __call__(self, constraints: Sequence[Constraint]) -> Masks:
        """Blocks, and gives up the GIL once for all rows. A broken grammar allows nothing."""
        bits = np.zeros((len(constraints), constraints[0].grammar.words), np.int32)
        matchers = [(each.grammar.matcher, index) for index, each in enumerate(constraints)]
        fill_next_token_bitmask_par(self._executor, matchers, bits)
        for allowed, (_, grammar, unwanted) in zip(bits.view(np.uint32), constraints, strict=True):
            grammar.note_error()
            if grammar.error:
                allowed[:] = 0
            elif unwanted:
                wanted = allowed.copy()
                for token_id in unwanted:
                    wanted[token_id // 32] &= ~np.uint32(1 << token_id % 32)
                if wanted.any():
                    allowed[:] = wanted
        return Masks([each.row for each in constraints], bits)


def masks_or_errors(make_masks: MaskMaker, constraints: Sequence[Constraint]) -> Masks:
    """A grammar that raises gets a mask that allows nothing, which fails its row alone."""
    try:
        return make_masks(constraints)
    except Exception as error:
        if len(constraints) == 1:
            [(row, grammar, _)] = constraints
            grammar.error = repr(error)
            return Masks([row], np.zeros((1, grammar.words), np.int32))
    bits = [masks_or_errors(make_masks, [each]).bits for each in constraints]
    return Masks([each.row for each in constraints], np.concatenate(bits))

"""Made-up conversations of a given size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any

from headrace.load_tests.exchange import UserTurn, UserTurns

# Ordinary tokens in any vocabulary of 32,000 or more.
TOKEN_IDS = range(1000, 30000)
# Common enough to be one token each, so that no tokenizer is needed to size a prompt.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work number night
point home water room mother area money story fact month right study book eye job word business side
kind head house service friend father power hour game line end member law car city name team minute
idea body back face level office door health person art war history party result change morning
reason research girl moment air teacher force river light stone road tree field market paper"""
WORDS = _WORDS.split()


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    prompt_tokens: int
    """New in each turn."""
    output_tokens: int
    turns: int = 1
    shared_prefix: int = 0
    """Tokens before the first turn's own."""
    prefixes: int = 1
    """How many different prefixes the conversations take in turn."""
    token_ids: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)


def made_up(shape: Shape, random: Random) -> Iterator[UserTurns]:
    """Without end. Only the shared prefixes repeat, so nothing else can come from a cache."""

    def draw(length: int) -> list[Any]:
        return random.choices(TOKEN_IDS if shape.token_ids else WORDS, k=length)

    def turn(prefix: list[Any]) -> UserTurn:
        tokens = prefix + draw(shape.prompt_tokens)
        prompt = tokens if shape.token_ids else " ".join(tokens)
        return UserTurn(prompt, shape.output_tokens, shape.fields)

    prefixes = [draw(shape.shared_prefix) for _ in range(shape.prefixes)]
    for number in count():
        yield [turn(prefixes[number % len(prefixes)]), *(turn([]) for _ in range(shape.turns - 1))]

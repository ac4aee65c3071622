"""How each family of models writes tool calls, as data for the one parser and the one grammar."""

import re
from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class CallFormat:
    """`opener`, `bracket`, calls with `separator` between them, and `closer`.

    A call is a JSON object that holds its name and its arguments, unless there is a `name_end`.
    """

    opener: str
    bracket: str = ""
    separator: str = ""
    closer: str = ""
    name_end: str = ""
    """Stands between a plain name and the arguments."""
    id_mark: str = ""
    """May follow a plain name, with an id that nobody needs."""
    arguments_key: str = "arguments"
    padding: str = ""
    """What the model writes after the opener, before the closer and between openers."""
    bare: bool = False
    """At the start of the answer, a call needs no opener."""
    one_call_a_turn: bool = False
    short_ids: bool = False
    """The template takes only ids of nine letters and digits."""


HERMES = CallFormat("<tool_call>", closer="</tool_call>", padding="\n")
LLAMA = CallFormat(
    "<|python_tag|>", separator=";", arguments_key="parameters", bare=True, one_call_a_turn=True
)
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", bracket="[", separator=",", closer="]", short_ids=True)
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", name_end="[ARGS]", id_mark="[CALL_ID]", short_ids=True)
FALLBACK = replace(HERMES, one_call_a_turn=True)
"""For a model that was not trained on tools. Once made to call, it would repeat itself for ever."""


def format_of(template: str) -> CallFormat | None:
    """None for a template that knows no tools, or writes calls in some other way."""
    if "tool_calls" not in template or not re.search(r"\btools\b", template):
        return None
    if MISTRAL_NAMED.opener in template:
        return MISTRAL_NAMED if MISTRAL_NAMED.name_end in template else MISTRAL_LIST
    if HERMES.opener in template:
        # Some models put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA if "ipython" in template else None

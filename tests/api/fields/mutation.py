"""Values that no field expects, and how they are put into a request."""

import json

from hypothesis import strategies as st

# As JSON text, since Python cannot write some of them.
EXTREMES = [
    *"null true false 0 1 -1 2 -0.0 0.5 1e-320 1e308 -1e308 1e999 NaN Infinity -Infinity".split(),  # noqa: SIM905
    *(str(number) for number in (20, 399, 400, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**400)),
    *map(
        json.dumps, ["", " ", "\0", "\ud800", "a\udfff", "🦦", "</s>", "{{ x }}", "(", "7", "auto"]
    ),
    *map(json.dumps, ["x" * 3000, "9" * 5000, [], [[]], [None], [""], [-1], [2**64], [1, "a"]]),
    *map(json.dumps, [[{}], {}, {"": None}, {"\ud800": 1}, {"-1": 1}, {"9" * 30: 1}, {"type": []}]),
    *map(json.dumps, [{"$ref": "#"}, {"messages": 1}, {"self": 1}, {"a": float("nan")}]),
    *("[" * depth + "]" * depth for depth in (40, 110)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (40, 110)),
]
UNREADABLE = ["9" * 5000, "[" * 700 + "]" * 700, '{"a":' * 5000 + "1" + "}" * 5000]
"""Past the parser's limits, so the request may be refused as a whole."""
_WORDS = st.sampled_from(["type", "text", "function", "name", "role", "user", "content", "schema"])
_ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)
VALUES = st.sampled_from(EXTREMES) | _ANY_JSON.map(json.dumps)

_HOLE = "$hole"


def paths_in(value, path=()):
    """Of every value inside this one, at any depth."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths_in(inner, (*path, key))


def mutated(body, path, value):
    """The body as JSON text, with that text at the path."""
    parent = body = json.loads(json.dumps(body))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = _HOLE
    return json.dumps(body).replace(f'"{_HOLE}"', value)

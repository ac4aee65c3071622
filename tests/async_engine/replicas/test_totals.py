from dataclasses import dataclass

from headrace.replicas.totals import summed


@dataclass(frozen=True)
class Figures:
    count: int
    buckets: tuple[int, ...]
    reasons: dict[str, int]


@dataclass(frozen=True)
class Outer:
    seconds: float
    inner: Figures


def test_fields_of_any_depth_are_summed():
    first = Outer(0.5, Figures(1, (1, 2), {"stop": 1}))
    second = Outer(0.25, Figures(2, (10, 20), {"stop": 2, "length": 5}))
    assert summed([first, second]) == Outer(0.75, Figures(3, (11, 22), {"stop": 3, "length": 5}))

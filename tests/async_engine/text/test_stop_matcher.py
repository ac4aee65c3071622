from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.sampler.params import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from headrace.text.stop_matcher import StopMatcher
from tests.support.work import work_of


@settings(max_examples=400)
@given(
    chunks=st.lists(st.tuples(st.text("abc", max_size=4), st.booleans())),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=5),
)
def test_equals_a_search_of_the_whole_text(chunks, stops):
    text = "".join(chunk for chunk, _ in chunks)
    allowed = [may_stop for chunk, may_stop in chunks for _ in chunk]
    matches = [
        (end, end - len(stop), stop)
        for end in range(1, len(text) + 1)
        for stop in stops
        if allowed[end - 1] and text[:end].endswith(stop)
    ]
    unfinished = [
        start
        for start in range(len(text) + 1)
        if any(stop.startswith(text[start:]) and stop != text[start:] for stop in stops)
    ]
    expected = min(matches)[1:] if matches else (unfinished[0], None)

    matcher, cleared = StopMatcher(stops), 0
    for chunk, may_stop in chunks:
        if matcher.match is None:
            cleared += matcher.feed(chunk, may_stop)
    assert (cleared, matcher.match) == expected


def test_the_largest_set_of_near_misses_is_cheap():
    stops = ["a" * (MAX_STOP_LENGTH - 4) + f"{n:04}" for n in range(MAX_STOP_STRINGS)]
    matcher, cleared = StopMatcher(stops), []
    building = work_of(StopMatcher, stops)
    feeding = work_of(lambda: cleared.extend(matcher.feed("aaaa") for _ in range(2500)))

    # No walk over the strings' characters, and none over the strings for each character fed.
    assert building < MAX_STOP_LENGTH
    assert feeding / 10_000 < MAX_STOP_STRINGS / 4
    assert sum(cleared) + matcher.feed("0007") == 10_000 - (MAX_STOP_LENGTH - 4)
    assert matcher.match == stops[7]

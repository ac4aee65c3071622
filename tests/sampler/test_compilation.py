"""Sequences share a compiled grammar, and none suffers for it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from headrace import InvalidRequest, SamplingParams
from headrace.sampler import compilation, mask_thread
from headrace.sampler.grammar import Constraint, GrammarCompiler, source_of
from tests.support.fake_device import until
from tests.support.grammars import COMPILER_ARGUMENTS, TOKENIZER, say

pytestmark = pytest.mark.anyio

# After "00000", a mask has to track where each letter stood, which is too much for the lexer.
TRAP = (
    r"1\d{600}|0{5}\d("
    + "|".join(f".*{c}.{{{20 + i}}}" for i, c in enumerate("abcdefghijklmnop"))
    + ")!"
)
HARMLESS, FATAL = "1" * 601, "000000aaa"


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(*COMPILER_ARGUMENTS)


@pytest.fixture
def compiled(monkeypatch):
    """The text of each compilation. One takes a millisecond, and masks take no time."""
    texts = []

    def matcher(tokenizer, text, **options):
        texts.append(text)
        return LLMatcher(tokenizer, text, **options)

    clock = SimpleNamespace(thread_time=count(step=0.001).__next__, perf_counter=lambda: 0)
    monkeypatch.setattr(compilation, "LLMatcher", matcher)
    monkeypatch.setattr(compilation, "_MOST_FUEL", 20_000)
    monkeypatch.setattr(compilation, "time", clock)
    monkeypatch.setattr(mask_thread, "time", clock)
    return texts


@pytest.fixture
def regex(compiler):
    gc.disable()  # As in the server, which seldom makes a full collection.
    yield lambda pattern: compiler.compile("regex", source_of(SamplingParams(regex=pattern)))
    compiler.close()
    gc.enable()


async def test_requests_share_one_compilation_at_once_and_in_turn(regex, compiled):
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8, initializer=start.wait) as threads:
        grammars = list(threads.map(regex, ["yes|no"] * 200))
    assert not any(grammar.matcher or grammar.copy().matcher for grammar in grammars)
    assert await say(*zip(grammars, ["yes", "no", "yo"], strict=False)) == ["ok", "ok", "refused"]
    del grammars
    assert await say((regex("yes|no"), "no")) == ["ok"]
    assert len(compiled) == 1


def test_a_refusal_is_not_compiled_again(regex, compiled):
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="regex cannot be enforced"):
            regex("(")
    assert len(compiled) == 1


def test_idle_compilations_are_bounded_and_held_ones_are_still_found(regex, compiled, monkeypatch):
    monkeypatch.setattr(compilation, "_MOST_KEPT", 4)
    held = regex("held")
    idle = [weakref.ref(regex(str(number)).compilation) for number in range(10)]
    assert [bool(each()) for each in idle] == [False] * 6 + [True] * 4
    assert regex("held").compilation is held.compilation


async def test_a_lexer_that_has_grown_for_long_ends_with_its_sequences(regex, compiled):
    mask_thread.time.perf_counter = count().__next__
    grammar = regex("a+")
    worn = weakref.ref(grammar.compilation)
    assert await say((grammar, "aaaa")) == ["ok"]
    assert regex("a+").compilation is not worn()
    del grammar
    await until(lambda: not worn())  # The mask thread lets go a moment after it has answered.


async def test_only_those_who_break_a_shared_lexer_fail(regex, compiled):
    first, last, paused, waiting, *culprits = (regex(TRAP) for _ in range(12))
    for token_id in TOKENIZER.encode(HARMLESS[:590]).ids:
        for grammar in (first, last, paused):
            grammar.advance(token_id)
    rest = HARMLESS[590:]
    outcomes = await say((first, rest), *((each, FATAL) for each in culprits), (last, rest + "1"))
    assert outcomes == ["ok", *["lexer error: too many expressions constructed"] * 8, "refused"]
    assert await say((paused, rest), (waiting, HARMLESS)) == ["ok", "ok"]
    assert len(compiled) == 3


async def test_a_request_that_breaks_a_lexer_is_not_given_one_for_each_choice(regex, compiled):
    request = regex(TRAP)
    culprits = [(request.copy(), f"00000{digit}aaa") for digit in range(10)]
    *outcomes, bystander = await say(*culprits, (regex(TRAP), HARMLESS))
    assert (set(outcomes), bystander) == ({"lexer error: too many expressions constructed"}, "ok")
    assert len(compiled) == 3


async def test_masks_that_break_lexers_use_up_a_steps_time(regex, compiled):
    mask_thread.time.perf_counter = count(step=0.4).__next__
    outcomes = await say(*((regex(TRAP), f"00000{digit}aaa") for digit in range(10)))
    assert ["too long to compile" in outcome for outcome in outcomes] == [False] * 3 + [True] * 7


async def test_a_token_taken_on_a_broken_lexer_is_not_lost(regex, compiled):
    victim, culprit = regex(TRAP), regex(TRAP)
    await mask_thread.MaskThread(1).make([Constraint(0, victim, ())])
    assert await say((culprit, FATAL)) != ["ok"]
    victim.advance(TOKENIZER.token_to_id("1"))
    assert await say((victim, HARMLESS[1:])) == ["ok"]


async def test_no_step_waits_for_a_lone_culprit_or_a_long_compilation(regex, compiled):
    assert await say((regex(TRAP), FATAL)) == ["lexer error: too many expressions constructed"]
    assert len(compiled) == 1
    compilation.time.thread_time = count(step=2).__next__
    outcomes = await say((regex(TRAP), FATAL), (regex(TRAP), HARMLESS))
    assert all("too long to compile" in outcome for outcome in outcomes)
    assert len(compiled) == 2
    assert await say((regex(TRAP), HARMLESS)) == ["ok"]

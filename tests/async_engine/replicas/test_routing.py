from dataclasses import dataclass, field

import pytest

from headrace import Chat
from headrace.replicas.routing import PrefixIndex, choose, hashes_of, token_hashes

IDS = list(range(100))
ASKED = {"role": "user", "content": "Hi"}


@dataclass
class Replica:
    load: int = 0
    prefixes: PrefixIndex = field(default_factory=lambda: PrefixIndex(1000))


def having(prompt, load=0, salt=None):
    replica = Replica(load)
    replica.prefixes.remember(hashes_of(prompt, salt).prompt)
    return replica


def chosen(replicas, prompt, salt=None):
    winner = choose(replicas, hashes_of(prompt, salt))
    return next(number for number, each in enumerate(replicas) if each is winner)


def test_a_new_prompt_goes_to_the_idlest():
    assert chosen([Replica(2), Replica(1), Replica(3)], IDS) == 1


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (IDS, [*IDS[:40], 7, 7]),
        ("word " * 40, "word " * 30 + "other"),
        ([ASKED], Chat([ASKED, {"role": "assistant", "content": "Yes?"}, ASKED])),
    ],
)
def test_a_shared_prefix_outweighs_a_little_load_but_not_a_lot(first, later):
    assert chosen([Replica(), having(first, load=2)], later) == 1
    assert chosen([Replica(), having(first, load=3)], later) == 0
    assert chosen([Replica(100), having(first, load=125)], later) == 1
    assert chosen([Replica(100), having(first, load=126)], later) == 0


def test_the_longest_prefix_wins():
    assert chosen([having(IDS[:32]), having(IDS[:64], load=1), having(IDS[:48])], IDS) == 1


def test_a_prefix_counts_only_from_the_start_and_under_its_salt():
    assert chosen([Replica(), having(IDS, load=1)], IDS[16:]) == 0
    assert chosen([Replica(), having(IDS, load=1, salt="a")], IDS, salt="b") == 0
    assert chosen([Replica(), having(IDS, load=1, salt="a")], IDS, salt="a") == 1


def test_a_conversation_returns_to_its_cache_whatever_the_load():
    chat = Chat([ASKED], earlier_token_ids=IDS)
    assert chosen([having(IDS[:80]), having(IDS, load=500)], chat) == 1


def test_conversations_that_lost_their_replica_do_not_crowd_one_with_their_system_prompt():
    chat = Chat([ASKED], earlier_token_ids=IDS)
    assert chosen([having(IDS[:80], load=9), Replica()], chat) == 1


def test_the_oldest_prompt_is_forgotten_first_and_from_its_end():
    prefixes, old, new = (
        PrefixIndex(blocks=4),
        token_hashes(IDS, None),
        token_hashes([5] * 64, None),
    )
    prefixes.remember(old)
    prefixes.remember(new)
    assert (len(old), prefixes.match(old), prefixes.match(new)) == (6, 4, 4)


@pytest.mark.parametrize("prompt", [None, 7, [[1]] * 16, Chat(None)])
def test_a_bad_prompt_is_still_routed_so_that_a_replica_can_refuse_it(prompt):
    assert chosen([Replica(1), Replica()], prompt) == 1

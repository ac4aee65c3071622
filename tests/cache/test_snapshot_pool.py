import pytest

from headrace.cache.snapshot_pool import SnapshotPool


def counts(pool):
    return {"free": pool.free, "cached": pool.cached, "held": pool.held}


def cache(pool, *hashes):
    for block_hash in hashes:
        snapshot = pool.take()
        pool.index(snapshot, block_hash)
        pool.release(snapshot)


def eviction_order(pool, *hashes):
    order = []
    while pool.take() is not None:
        order += [each for each in hashes if each not in pool and each not in order]
    return order


def test_a_held_snapshot_is_never_handed_out():
    pool = SnapshotPool(2)
    cache(pool, b"a")
    first, second = pool.hold(b"a"), pool.hold(b"a")
    assert pool.take() != first
    pool.release(first)
    assert pool.take() is None
    pool.release(second)
    assert pool.take() == first
    assert b"a" not in pool


def test_the_snapshot_freed_last_is_reused_first():
    pool = SnapshotPool(100)
    _, touched, _ = pool.take(), pool.take(), pool.take()
    pool.release(touched)
    assert pool.take() == touched


def test_a_second_release_raises():
    pool = SnapshotPool(1)
    pool.release(snapshot := pool.take())
    with pytest.raises(KeyError):
        pool.release(snapshot)
    assert counts(pool) == {"free": 1, "cached": 0, "held": 0}


def test_the_demoted_go_first_and_then_the_least_recently_used():
    pool, hashes = SnapshotPool(5), (b"a", b"b", b"c", b"d", b"e")
    cache(pool, *hashes)
    pool.refresh(b"a")
    for block_hash in (b"c", b"d", b"e", b"unknown"):
        pool.demote(block_hash)
    pool.refresh(b"c")
    pool.refresh(b"unknown")
    assert eviction_order(pool, *hashes) == [b"d", b"e", b"b", b"a", b"c"]


def test_a_state_saved_twice_is_cached_once_and_counts_as_used():
    pool = SnapshotPool(3)
    cache(pool, b"a", b"b", b"a")
    assert counts(pool) == {"free": 1, "cached": 2, "held": 0}
    assert eviction_order(pool, b"a", b"b") == [b"b", b"a"]

import pytest

from headrace.cache.block_pool import BlockPool, blocks_for


def counts(pool):
    return {"free": pool.free, "cached": pool.cached, "held": pool.held}


def cache(pool, *hashes):
    blocks = pool.take(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.index(block, block_hash)
    pool.release(blocks)
    return list(blocks)


def test_a_started_block_counts_whole():
    assert [blocks_for(tokens) for tokens in (0, 1, 16, 17, 32)] == [0, 1, 1, 2, 2]


def test_blocks_are_handed_out_once_until_released():
    pool = BlockPool(4)
    first, second = pool.take(3), pool.take(1)
    assert sorted(first + second) == [0, 1, 2, 3]
    assert pool.take(1) is None
    pool.release(first)
    assert counts(pool) == {"free": 3, "cached": 0, "held": 1}


def test_the_block_freed_last_is_reused_first():
    pool = BlockPool(100)
    pool.take(2)
    touched = pool.take(3)
    pool.release(touched)
    assert pool.take(3) == touched


def test_a_second_release_raises():
    pool = BlockPool(2)
    blocks = pool.take(1)
    pool.release(blocks)
    with pytest.raises(KeyError):
        pool.release(blocks)
    assert counts(pool) == {"free": 2, "cached": 0, "held": 0}


def test_a_prefix_is_found_up_to_its_first_gap():
    pool = BlockPool(4)
    blocks = cache(pool, b"a", b"b", b"c")
    assert counts(pool) == {"free": 1, "cached": 3, "held": 0}
    assert pool.find_prefix([b"a", b"b", b"c"]) == blocks
    assert pool.find_prefix([b"a", b"other", b"c"]) == blocks[:1]


def test_a_shared_block_is_held_until_its_last_holder_lets_go():
    pool = BlockPool(1)
    prefix = cache(pool, b"a")
    first, second = pool.take(0, prefix), pool.take(0, prefix)
    pool.release(first)
    assert pool.take(1) is None
    pool.release(second)
    assert counts(pool) == {"free": 0, "cached": 1, "held": 0}


def test_a_cached_prefix_does_not_also_count_as_room():
    pool = BlockPool(3)
    prefix = cache(pool, b"a", b"b")
    assert pool.take(2, prefix) is None
    assert counts(pool) == {"free": 1, "cached": 2, "held": 0}
    assert sorted(pool.take(1, prefix)) == [0, 1, 2]


def test_free_blocks_go_before_cached_ones():
    pool = BlockPool(3)
    blocks = cache(pool, b"a")
    pool.take(2)
    assert pool.find_prefix([b"a"]) == blocks


def test_a_prefix_is_evicted_from_its_end():
    pool = BlockPool(3)
    blocks = cache(pool, b"a", b"b", b"c")
    assert pool.take(1) == (blocks[2],)
    assert pool.find_prefix([b"a", b"b", b"c"]) == blocks[:2]


def test_the_prefix_used_least_recently_is_evicted():
    pool = BlockPool(2)
    older = cache(pool, b"older")
    cache(pool, b"newer")
    pool.release(pool.take(0, older))
    pool.take(1)
    assert (pool.find_prefix([b"older"]), pool.find_prefix([b"newer"])) == (older, [])


def test_an_evicted_block_comes_back_as_free():
    pool = BlockPool(1)
    cache(pool, b"a")
    pool.release(pool.take(1))
    assert counts(pool) == {"free": 1, "cached": 0, "held": 0}


def test_a_block_computed_twice_is_cached_once():
    pool = BlockPool(2)
    first = cache(pool, b"a")
    cache(pool, b"a")
    assert pool.find_prefix([b"a"]) == first
    assert counts(pool) == {"free": 1, "cached": 1, "held": 0}


def test_a_block_takes_over_only_from_a_copy_that_nobody_holds():
    pool = BlockPool(2)
    older = pool.take(0, cache(pool, b"a"))
    [newer] = pool.take(1)
    pool.take_over(newer, b"a")
    assert pool.find_prefix([b"a"]) == list(older)
    pool.release(older)
    pool.take_over(newer, b"a")
    assert pool.find_prefix([b"a"]) == [newer]
    assert counts(pool) == {"free": 1, "cached": 0, "held": 1}

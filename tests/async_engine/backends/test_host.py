"""Limits read from made-up /proc and /sys trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from headrace.backends import host
from headrace.errors import LoadError
from headrace.options import EngineOptions

MIB, GIB = 1 << 20, 1 << 30
V1 = "5:cpu,cpuacct:/docker/app\n4:memory:/docker/app\n1:name=systemd:/docker/app\n"
V2 = "0::/pod/app\n"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """64 GiB free, and 16 cores of two threads each."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)


def tree(root, membership, groups):
    files = {"proc/self/cgroup": membership} | {
        f"sys/fs/cgroup/{group}/{name}": content
        for group, contents in groups.items()
        for name, content in contents.items()
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def v2_memory(limit, used, **more):
    return {"memory.max": limit, "memory.current": used} | {
        f"memory.{name}": value for name, value in more.items()
    }


def v1_memory(limit, used, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v1_cpu(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}


MEMORY = {
    "v2": (V2, {"pod/app": v2_memory(900, 200)}, 700),
    "v2, no limit": (V2, {"pod/app": v2_memory("max", 200, high="max")}, 64 * GIB),
    "v2, above the machine's": (V2, {"pod/app": v2_memory(99 * GIB, 200)}, 64 * GIB),
    "v2, tighter parent": (V2, {"pod/app": v2_memory(900, 200), "pod": v2_memory(900, 800)}, 100),
    "v2, own namespace": ("0::/\n", {"": v2_memory(900, 200)}, 700),
    "v2, soft limit": (V2, {"pod/app": v2_memory("max", 200, high=500)}, 300),
    "v2, over the limit": (V2, {"pod/app": v2_memory(900, 901)}, 0),
    "v2, full of file cache": (
        V2,
        {"pod/app": v2_memory(900, 900, stat="anon 200\nactive_file 600\ninactive_file 100")},
        700,
    ),
    "v1": (V1, {"memory/docker/app": v1_memory(900, 200)}, 700),
    "v1, no limit": (V1, {"memory/docker/app": v1_memory(2**63 - 4096, 200)}, 64 * GIB),
    "v1, mounted at its own group": (V1, {"memory": v1_memory(900, 200)}, 700),
    "v1, children's file cache": (
        V1,
        {"memory/docker": v1_memory(900, 900, "inactive_file 1\ntotal_inactive_file 300")},
        300,
    ),
}
CORES = {
    "v2": (V2, {"pod/app": {"cpu.max": "400000 100000"}}, 4),
    "v2, no quota": (V2, {"pod/app": {"cpu.max": "max 100000"}}, 16),
    "v2, tighter parent": (V2, {"pod/app": {"cpu.max": "8 1"}, "pod": {"cpu.max": "3 1"}}, 3),
    "v2, part of a core more": (V2, {"pod/app": {"cpu.max": "250000 100000"}}, 2),
    "v2, under one core": (V2, {"pod/app": {"cpu.max": "10000 100000"}}, 1),
    "v1": (V1, {"cpu,cpuacct/docker/app": v1_cpu(300_000)}, 3),
    "v1, no quota": (V1, {"cpu,cpuacct": v1_cpu(-1)}, 16),
}


@pytest.mark.parametrize(("membership", "groups", "expected"), MEMORY.values(), ids=MEMORY)
def test_available_memory(tmp_path, membership, groups, expected):
    assert host.available_memory(tree(tmp_path, membership, groups)) == expected


@pytest.mark.parametrize(("membership", "groups", "expected"), CORES.values(), ids=CORES)
def test_usable_cores(tmp_path, membership, groups, expected):
    assert host.usable_cores(tree(tmp_path, membership, groups)) == expected


def test_affinity_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 5, 9})
    assert host.usable_cores(tmp_path) == 3


def test_system_without_cgroups_or_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert (host.usable_cores(tmp_path), host.available_memory(tmp_path)) == (16, 64 * GIB)


def test_unreadable_file_sets_no_limit(tmp_path):
    (tree(tmp_path, V2, {}) / "sys/fs/cgroup/cpu.max").mkdir(parents=True)
    assert host.usable_cores(tmp_path) == 16


@pytest.mark.parametrize(
    ("asked", "context_blocks", "available", "blocks"),
    [
        pytest.param(None, 10, 64 * GIB, 2048, id="2 GiB at most"),
        pytest.param(None, 10, 4 * GIB, 1024, id="a quarter"),
        pytest.param(None, 3000, 4 * GIB, 3000, id="raised to one context"),
        pytest.param(None, 5000, 4 * GIB, 1024, id="the context does not fit"),
        pytest.param(3 * GIB, 10, 4 * GIB, 3072, id="set higher"),
        pytest.param(5 * MIB + 1, 10, 4 * GIB, 5, id="set lower"),
    ],
)
def test_pool_size(monkeypatch, asked, context_blocks, available, blocks):
    monkeypatch.setattr(host, "available_memory", lambda: available)
    options = EngineOptions(kv_cache_bytes=asked)
    assert host.host_capacity(options, MIB, 16 * context_blocks - 15).blocks == blocks


@pytest.mark.parametrize(
    ("asked", "available", "message"),
    [(None, 3 * MIB, "no memory"), (MIB - 1, GIB, "1,048,575"), (GIB + 1, GIB, "1,073,741,825")],
)
def test_impossible_pool_is_refused(asked, available, message):
    with pytest.raises(LoadError, match=message):
        host.pool_blocks(asked, MIB, 4096, available)

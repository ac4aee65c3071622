"""How much of this machine the process may use. A container's limits count."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from headrace.backends.state_room import state_room
from headrace.cache.block_pool import blocks_for
from headrace.errors import LoadError
from headrace.options import EngineOptions
from headrace.scheduling.scheduler import Capacity

DEFAULT_KV_BYTES = 2 << 30
DEFAULT_MAX_RUNNING = 128
# A CPU's products reach their full rate well below this, and every stream waits for a whole step.
DEFAULT_STEP_TOKENS = 256


def host_capacity(
    options: EngineOptions, block_bytes: int, context_length: int, state_bytes: int = 0
) -> Capacity:
    """The limits of a back end that computes on the CPU. Ask once its weights are loaded."""
    available = available_memory()
    room = state_room(options, state_bytes, available, DEFAULT_MAX_RUNNING)
    return Capacity(
        pool_blocks(options.kv_cache_bytes, block_bytes, context_length, available - room.bytes),
        room.slots,
        options.step_tokens or DEFAULT_STEP_TOKENS,
        room.snapshots,
    )


def check_weights_fit(needed: int, shrink: str | None) -> None:
    """Ask before loading: the kernel kills a process that runs out, and says nothing."""
    if needed > (available := available_memory()):
        smaller = f"{shrink} or a smaller model" if shrink else "a smaller model"
        raise LoadError(
            f"the weights need {needed / 1e6:,.0f} MB of memory and {available / 1e6:,.0f} MB is "
            f"available: free some, raise the container's limit, or use {smaller}"
        )


def available_memory(root: Path = Path("/")) -> int:
    amounts = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        # Past memory.high a process is not killed, but it is slowed to a crawl.
        limits = _words(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        used = _words(group, "memory.current", "memory.usage_in_bytes")
        if used:
            room = _file_cache(group) - int(used[0])
            amounts += [max(0, int(limit) + room) for limit in limits if limit != "max"]
    return min(amounts)


def usable_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    # A second thread on a core adds no multipliers and no memory bandwidth.
    counts = [allowed, psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0] not in ("max", "-1"):
            counts.append(int(quota[0]) / int(quota[1]))
    return max(1, int(min(counts)))


def pool_blocks(
    asked_bytes: int | None, block_bytes: int, context_length: int, available: int
) -> int:
    if asked_bytes is None:
        blocks = min(DEFAULT_KV_BYTES, available // 4) // block_bytes
        if blocks_for(context_length) * block_bytes <= available:
            blocks = max(blocks, blocks_for(context_length))
        if not blocks:
            raise LoadError("no memory is left for the KV cache: use a smaller model")
        return blocks
    if not block_bytes <= asked_bytes <= available:
        raise LoadError(
            f"kv_cache_bytes, the KV cache size, is {asked_bytes:,}: set it between one block "
            f"({block_bytes:,}) and the memory available ({available:,})"
        )
    return asked_bytes // block_bytes


def _file_cache(group: Path) -> int:
    """The kernel drops these pages before it runs out. Weights read twice are among the active."""
    words = _words(group, "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=True))
    kinds = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, in either version's layout."""
    for line in _words(root / "proc/self", "cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            relative = Path(path.lstrip("/"))
            for ancestor in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _words(folder: Path, *names: str) -> list[str]:
    words = []
    for name in names:
        with contextlib.suppress(OSError):  # Absent, or hidden by a sandbox.
            words += (folder / name).read_text().split()
    return words

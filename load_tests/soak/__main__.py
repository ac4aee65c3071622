"""`python -m headrace.load_tests.soak`. It exits with 1 if any check fails."""

import argparse
import resource
import sys
from collections.abc import Sequence

import anyio

from headrace.load_tests.exchange import BenchError
from headrace.load_tests.soak.crowd import Crowd
from headrace.load_tests.soak.memory import memory_faults
from headrace.load_tests.soak.server import LAUNCHER, WatchedServer, watched_server
from headrace.load_tests.soak.sockets import LEAST_SHARE, SocketLoad, share_kept

_LONGEST_MINUTES = 24 * 60
_OPEN_FILES = 4096


def parse_flags(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m headrace.load_tests.soak", description=__doc__)
    flag = parser.add_argument
    flag(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the model to serve (default: %(default)s)",
    )
    flag("--minutes", type=float, default=10.0, help="time in the crowd (default: %(default)s)")
    flag("--device", help="as for headrace serve (default: auto, or fake:10 with --sockets)")
    flag(
        "--kv-cache-size",
        default="24MiB",
        help="KV pool, small so that it fills (default: %(default)s)",
    )
    flag(
        "--store-bytes", default=str(2**20), help="response store, small too (default: %(default)s)"
    )
    flag("--seed", type=int, default=0, help="seed of the clients' choices (default: %(default)s)")
    flag("--sockets", action="store_true", help="instead: 1,000 sockets, 100 of them stalled")
    flags = parser.parse_args(argv)
    if not 0 < flags.minutes <= _LONGEST_MINUTES:
        parser.error(f"--minutes must be above 0 and at most {_LONGEST_MINUTES}")
    flags.device = flags.device or ("fake:10" if flags.sockets else "auto")
    return flags


async def soak(flags: argparse.Namespace, launcher: Sequence[str] = LAUNCHER) -> list[str]:
    """Returns the faults that it found."""
    server_flags = ["--device", flags.device]
    if not flags.sockets:
        server_flags += ["--kv-cache-size", flags.kv_cache_size, "--store-bytes", flags.store_bytes]
    async with watched_server(flags.model, server_flags, launcher) as server:
        idle_tasks = (await server.counts()).tasks
        try:
            faults = await (_sockets(server) if flags.sockets else _crowd(server, flags))
        except Exception as failure:
            faults = [f"the run broke off: {failure!r:.2000}"]
        return faults + await server.leaks(idle_tasks) + await server.stop()


async def _crowd(server: WatchedServer, flags: argparse.Namespace) -> list[str]:
    # The fake device's pool has one size, and takes no memory.
    crowd = Crowd(server, 60 * flags.minutes, flags.seed, not flags.device.startswith("fake"))
    await crowd.run()
    return crowd.faults + memory_faults(crowd.readings)


async def _sockets(server: WatchedServer) -> list[str]:
    share = await share_kept(server, SocketLoad())
    print(f"median share of the rate kept: {share:.1%}")
    return (
        [] if share >= LEAST_SHARE else [f"the others kept under {LEAST_SHARE:.0%} of their rate"]
    )


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse_flags(argv)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < _OPEN_FILES:  # The usual 1,024 is too few. The server inherits this.
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    try:
        faults = anyio.run(soak, flags)
    except BenchError as error:
        faults = [str(error)]
    for fault in faults:
        print("FAILED:", fault)
    if not faults:
        print("passed: no reply differed, nothing leaked and the server logged no error")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

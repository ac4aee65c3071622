"""The soak itself: each case alone, then all of them again and again in an unruly crowd."""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random

import aiohttp
import anyio

from headrace.load_tests.soak.cases import PATHS, Case, all_cases, ask
from headrace.load_tests.soak.memory import Reading, growth
from headrace.load_tests.soak.replies import BadReply, Reply
from headrace.load_tests.soak.server import WatchedServer
from headrace.load_tests.soak.unruly import Unruly

WELL_BEHAVED = 8
READINGS = 30
MOST_VISITS = 100_000
"""Of one client."""
MOST_FAULTS = 10
PATIENCE_SECONDS = 120

Visit = Callable[[Random], Awaitable[None]]


class Crowd:
    def __init__(self, server: WatchedServer, seconds: float, seed: int, fills_pool: bool) -> None:
        self.visits: Counter[str] = Counter()
        self.faults: list[str] = []
        self.readings: list[Reading] = []
        self._server = server
        self._seconds = seconds
        self._seed = seed
        self._pool_is_full = not fills_pool
        self._is_over = False

    async def run(self) -> None:
        """Leaves what went wrong in `faults`."""
        cases = all_cases()
        async with aiohttp.ClientSession(self._server.url) as http:
            with anyio.fail_after(PATIENCE_SECONDS * 5):
                alone = {case: await ask(http, case, f"alone {case}") for case in cases}
            oldest = next(alone[case][0].id for case in cases if case.route == "response")
            unruly = Unruly(self._server.url, http, cases, min(8.0, self._seconds / 8))
            clients: list[tuple[str, Visit]] = [
                *[("well-behaved", partial(_behave, http, alone))] * WELL_BEHAVED,
                *[("stalled", unruly.stall)] * 2,
                ("vanished", unruly.vanish),
                ("cancelled", unruly.cancel),
                ("nonsense", unruly.babble),
            ]
            async with anyio.create_task_group() as tasks:
                for index, (kind, visit) in enumerate(clients):
                    tasks.start_soon(self._repeat, kind, visit, Random(f"{self._seed} {index}"))
                await self._watch(http, oldest)
                self._is_over = True
        print("visits:", ", ".join(f"{count:,} {kind}" for kind, count in self.visits.items()))
        if (grown := growth(self.readings)) is not None:
            print(f"memory, last third of the full readings: {grown / 2**20:+.1f} MiB")

    async def _repeat(self, kind: str, visit: Visit, rng: Random) -> None:
        for _ in range(MOST_VISITS):
            try:
                with anyio.fail_after(PATIENCE_SECONDS):
                    await visit(rng)
            except Exception as failure:
                self.faults.append(f"a {kind} client met {failure!r:.2000}")
            self.visits[kind] += 1
            if self._is_over or len(self.faults) >= MOST_FAULTS:
                return

    async def _watch(self, http: aiohttp.ClientSession, oldest_response: str) -> None:
        print("seconds  resident MiB  well-behaved  preemptions  pool and store")
        started = anyio.current_time()
        for number in range(1, READINGS + 1):
            await anyio.sleep_until(started + self._seconds * number / READINGS)
            if len(self.faults) >= MOST_FAULTS:
                return
            counts = await self._server.counts()
            self._pool_is_full |= counts.free_blocks <= counts.total_blocks // 20
            async with http.get(f"{PATHS['response']}/{oldest_response}") as answer:
                is_full = self._pool_is_full and answer.status == 404
            reading = Reading(
                anyio.current_time() - started, self._server.resident_bytes(), is_full
            )
            self.readings.append(reading)
            print(
                f"{reading.seconds:7.0f}  {reading.resident_bytes / 2**20:12.1f}  "
                f"{self.visits['well-behaved']:12,}  {counts.preemptions:11,}  "
                f"{'full' if is_full else 'filling'}",
                flush=True,
            )


async def _behave(http: aiohttp.ClientSession, alone: dict[Case, list[Reply]], rng: Random) -> None:
    case = rng.choice(list(alone))
    # Half share their prefixes with the crowd, and half push those out of the cache.
    replies = await ask(http, case, rng.choice(["shared", str(rng.random())]))
    for turn, (got, expected) in enumerate(zip(replies, alone[case], strict=True)):
        if got != expected:
            raise BadReply(f"{case}, turn {turn}: {got} in the crowd but {expected} alone")

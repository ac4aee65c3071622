"""How far the steps have come, for the stages that must wait for each other."""

from headrace.signals import Signal


class StepsInFlight:
    """A step is planned, then has its sample queued on the device, and is then committed."""

    def __init__(self, most: int) -> None:
        self.planned = self.sampled = self.committed = 0
        self._most = most
        self._next_commit = Signal()
        self._is_refilling = self._is_device_hungry = False
        self._eased = Signal()

    def note_planned(self) -> None:
        self.planned += 1

    def note_nothing_to_plan(self) -> None:
        self._is_device_hungry &= self.planned > self.sampled
        self._ease()

    def note_sampled(self) -> None:
        self.sampled += 1
        self._is_device_hungry = False
        self._ease()

    def note_committed(self) -> None:
        self.committed += 1
        self._next_commit.send()
        self._is_refilling = True
        self._is_device_hungry = self._most > 1 and self.committed == self.sampled

    async def wait_for_room(self) -> None:
        while self.planned - self.committed == self._most:
            await self._next_commit.wait()

    async def wait_for_commits(self) -> None:
        """For a stage that then waits for something else, so the loop is free throughout."""
        self._ease()
        while self.committed < self.sampled:
            await self._next_commit.wait()
            self._ease()

    async def wait_until_device_is_fed(self) -> None:
        """After a commit, wait until the device has its next step or there is none to give it.

        Most steps are queued before the one ahead of them is committed. One that needs those
        tokens, for a draft or a grammar's mask, cannot be, and the device would stand idle if the
        host made text first. With one step in flight that idling is what was asked for.
        """
        while self._is_device_hungry:
            await self._eased.wait()

    async def give_way(self) -> None:
        """After a commit, leave the loop to the stages while they pass the next step along."""
        if self._is_refilling:
            await self._eased.wait()

    def _ease(self) -> None:
        """For now, the stages need no more turns of the loop."""
        self._is_refilling = False
        self._eased.send()

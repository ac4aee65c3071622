"""The share of recent time in which the device ran no step."""

WINDOW_SECONDS = 10.0


class IdleShare:
    """Looks back to a scrape at least a window ago, so that scrapers do not cut it short."""

    def __init__(self) -> None:
        self._older = self._newer = (0.0, 0.0)

    def at(self, uptime: float, busy: float) -> float:
        """Both are seconds since the engine started."""
        if uptime < self._newer[0]:  # A sum over replicas falls when one of them is replaced.
            self._older = self._newer = (0.0, 0.0)
        if uptime - self._newer[0] >= WINDOW_SECONDS:
            self._older, self._newer = self._newer, (uptime, busy)
        elapsed, worked = uptime - self._older[0], busy - self._older[1]
        # A step counts when it lands, so one that began before the window can overfill it.
        return min(1.0, max(0.0, 1 - worked / elapsed)) if elapsed else 1.0

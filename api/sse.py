"""Server-sent events."""

from aiohttp import web

from headrace.api.wire import encode


class EventStream(web.StreamResponse):
    """Frames are one `data:` line and a blank one. Some clients can parse nothing else."""

    def __init__(self) -> None:
        super().__init__(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )

    async def send(self, event: object) -> None:
        """Waits while the client is behind, which pauses the request that feeds it."""
        await self.write(b"data: %b\n\n" % encode(event))

    async def send_done(self) -> None:
        await self.write_eof(b"data: [DONE]\n\n")

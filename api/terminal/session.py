"""A conversation with a server, one response to a turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from headrace.api.access import KEY_VARIABLE
from headrace.api.terminal.screen import Screen
from headrace.api.wire import Json

_CONNECT_SECONDS = 10.0
_LAST_EVENTS = {"response.completed", "response.incomplete", "response.failed", "error"}


class ChatError(Exception):
    """The message is one line for the user."""


class ChatSession:
    """Each turn has a socket of its own.

    Nobody would answer pings while the user types, and this way the server may restart meanwhile.
    """

    def __init__(self, url: str, settings: Json, screen: Screen, api_key: str | None) -> None:
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._url = url
        self._settings = settings
        self._screen = screen
        self._parent: Json = {}
        self._history: list[Json] = []
        """All that was said and shown, for a server that has forgotten the parent."""
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._is_interrupted = False

    async def model_name(self) -> str:
        async with self._http() as http, http.get(f"{self._url}/v1/models") as reply:
            if reply.status == 401:
                advice = f"give the right one with --api-key or {KEY_VARIABLE}"
                raise ChatError(f"the server at {self._url} needs an API key: {advice}")
            if reply.status == 503:
                raise ChatError(f"the server at {self._url} is still loading its model")
            try:
                return str((await reply.json(content_type=None))["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ChatError(f"{self._url} is not a headrace server") from None

    async def say(self, text: str) -> None:
        """Show the reply as it comes. A turn that fails leaves the conversation as it was."""
        message = {"role": "user", "content": text}
        self._is_interrupted = False
        async with (
            self._http() as http,
            # The last event holds the whole reply, whatever its size.
            http.ws_connect(f"{self._url}/v1/responses", max_msg_size=0) as socket,
        ):
            shown, last = await self._respond(socket, {"input": [message], **self._parent})
            if last.get("error", {}).get("code") == "previous_response_not_found":
                shown, last = await self._respond(socket, {"input": [*self._history, message]})
            if error := last.get("error") or last["response"].get("error"):
                raise ChatError(error["message"])
            self._history += [message, {"role": "assistant", "content": shown}]
            self._parent = {"previous_response_id": last["response"]["id"]}
            if self._is_interrupted:
                # Text that was on its way was never seen, so the model should forget it too.
                self._parent["keep_chars"] = len(shown)
                self._screen.note("[interrupted]")
            elif last["type"] == "response.incomplete":
                self._screen.note("[cut off at the token limit]")

    async def interrupt(self) -> None:
        self._is_interrupted = True
        if self._socket:
            # `say` reports a lost connection.
            with suppress(ConnectionError):
                await self._socket.send_json({"type": "response.cancel"})

    async def _respond(
        self, socket: aiohttp.ClientWebSocketResponse, request: Json
    ) -> tuple[str, Json]:
        """The answer as far as it was shown, and the event that ended it."""
        await socket.send_json({"type": "response.create", **self._settings, **request})
        self._socket = socket
        if self._is_interrupted:
            await self.interrupt()
        shown: list[str] = []
        try:
            while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                event = message.json()
                if event["type"] in _LAST_EVENTS:
                    return "".join(shown), event
                if self._is_interrupted:
                    continue
                if event["type"] == "response.output_text.delta":
                    shown.append(event["delta"])
                    self._screen.answer(event["delta"])
                elif event["type"] == "response.reasoning_text.delta":
                    self._screen.reasoning(event["delta"])
        finally:
            self._socket = None
        raise ChatError(f"the server at {self._url} went away")

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[aiohttp.ClientSession]:
        timeout = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        try:
            async with aiohttp.ClientSession(timeout=timeout, headers=self._headers) as http:
                yield http
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            advice = "if you made it yourself, name its file in SSL_CERT_FILE"
            message = f"the certificate of {self._url} is not trusted ({reason}): {advice}"
            raise ChatError(message) from None
        except aiohttp.ClientSSLError:
            raise ChatError(f"the server at {self._url} does not speak TLS: try http://") from None
        except aiohttp.ServerDisconnectedError:
            advice = "if it has TLS, give --url with https://"
            raise ChatError(f"the server at {self._url} hung up: {advice}") from None
        except (aiohttp.ClientConnectorError, TimeoutError):
            advice = "start one with `headrace serve MODEL`, or give --url"
            raise ChatError(f"no server answers at {self._url}: {advice}") from None
        except aiohttp.ClientError as error:
            raise ChatError(f"cannot talk to {self._url}: {error}") from None

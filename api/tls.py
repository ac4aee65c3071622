"""TLS: the operator's certificate, and the layer between a socket and aiohttp."""

import asyncio
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from headrace.api.logs import log

_RECORD_BYTES = 16 * 2**10
_PIECE_BYTES = 4 * _RECORD_BYTES
"""OpenSSL's buffer never shrinks, so a large reply goes through it in pieces."""


class TlsFileError(Exception):
    """The message is one line for the operator."""


def load_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    """With no file for the key, it must be in that of the certificate."""
    if certificate is None:
        if key is not None:
            raise TlsFileError("a key needs its certificate: give --ssl-certfile")
        return None
    key_file = certificate if key is None else key
    _check_holds(certificate, "CERTIFICATE", "--ssl-certfile")
    _check_holds(key_file, "PRIVATE KEY", "--ssl-keyfile")

    def refuse_to_ask() -> NoReturn:  # OpenSSL would wait for a passphrase at the terminal.
        raise TlsFileError(f"the key {key_file} is encrypted: decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Only a second handshake could make a write wait for a read.
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key_file, refuse_to_ask)
    except ssl.SSLError as error:
        # The second is for a key of another algorithm.
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            message = f"the key {key_file} does not belong to the first certificate in "
            raise TlsFileError(message + certificate) from None
        reason = error.reason or "one of them is damaged"
        raise TlsFileError(f"cannot use {certificate} with the key {key_file}: {reason}") from None
    return context


def _check_holds(path: str, label: str, flag: str) -> None:
    """OpenSSL does not say which file is at fault."""
    if "-----BEGIN" in path:  # The next message would put a key in the log.
        raise TlsFileError(f"{flag} takes a path, not what is in the file")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise TlsFileError(f"cannot read {path}: {error.strerror}; check {flag}") from None
    if f"{label}-----".encode() not in content:
        raise TlsFileError(f"{path} holds no {label.lower()} in PEM form: check {flag}")


class TlsTransport(asyncio.Transport):
    """Encrypts straight into the socket's buffer, so limits and stalls work as without TLS.

    asyncio's own layer hides a connection until its handshake is done, hides the socket's buffer
    behind a second one, and takes 256 KiB for each connection.
    """

    def __init__(self, context: ssl.SSLContext, wire: asyncio.Transport) -> None:
        super().__init__()
        self._wire = wire
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def receive(self, data: bytes, protocol: asyncio.Protocol) -> None:
        """Go on with the handshake, and give the protocol whatever can be decrypted."""
        self._incoming.write(data)
        records, has_ended = [], True
        try:
            while record := self._session.read(_RECORD_BYTES):
                records.append(record)
        except ssl.SSLWantReadError:
            has_ended = False
        except ssl.SSLError as error:
            log.warning("TLS failed", reason=error.reason)
        self._flush()
        if records:
            protocol.data_received(b"".join(records))
        if has_ended:
            self.close()

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            if self.is_closing():
                return
            self._session.write(data[start : start + _PIECE_BYTES])
            self._flush()

    def close(self) -> None:
        with suppress(ssl.SSLError):  # It has said goodbye, and need not wait for the answer.
            self._session.unwrap()
        self._flush()
        self._wire.close()

    def abort(self) -> None:
        self._wire.abort()

    def is_closing(self) -> bool:
        return self._wire.is_closing()

    def can_write_eof(self) -> bool:
        return False

    def pause_reading(self) -> None:
        self._wire.pause_reading()

    def resume_reading(self) -> None:
        self._wire.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._wire.get_write_buffer_size()

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._wire.get_protocol()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":
            return self._session.context
        return self._wire.get_extra_info(name, default)

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self.is_closing():
            self._wire.write(data)

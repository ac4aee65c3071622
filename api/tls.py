"""The operator's certificate and key, with a clear word on what is wrong with them."""

import ssl
from pathlib import Path
from typing import NoReturn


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

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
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

"""Bounds JSON's depth and number of values before it is parsed.

Parsing holds the GIL for a time that follows the number of values and not of bytes: 30 MB of text
takes milliseconds, and 30 MB of empty arrays seconds. This scan can be cut into short turns.
"""

import re
from array import array
from itertools import accumulate

from anyio.lowlevel import checkpoint

from headrace.api.errors import ApiError
from headrace.api.limits import Limits
from headrace.checks import too_deep

TURN_BYTES = 2**16
_CONTAINER_WEIGHT = 8
"""An object, an array or a key costs about as much to build as this many numbers."""
_VALUE_BYTES = 48
"""A number, and its places in the lists that it is copied to."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_LATER_BYTES = bytes([*range(0x80), *range(0xC0, 0x100)])
_NOT_LONGEST_LEADS = bytes(range(0xF0))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def check_shape(data: bytes | bytearray, limits: Limits) -> int:
    """Returns about how many bytes it takes once parsed.

    Whatever is not JSON is left for the parser to refuse.
    """
    depth = values = in_string = 0
    characters, width = len(data), 1
    escape = b""
    for start in range(0, len(data), TURN_BYTES):
        if start:
            await checkpoint()
        text = escape + data[start : start + TURN_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if not text.isascii() or b"\\u" in text:
            characters -= 5 * text.count(b"\\u") + len(text.translate(None, _NOT_LATER_BYTES))
            is_widest = _SURROGATE.search(text) or text.translate(None, _NOT_LONGEST_LEADS)
            width = max(width, 4 if is_widest else 2)
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        changes = marks.translate(_DEPTH_CHANGES, b",:")
        values += marks.count(b",") + _CONTAINER_WEIGHT * (changes.count(1) + marks.count(b":"))
        depths = list(accumulate(array("b", changes), initial=depth))
        depth = depths[-1]
        if max(depths) > limits.max_json_depth:
            raise ApiError(400, too_deep("the request", limits.max_json_depth), code="invalid_json")
        if values > limits.max_json_values:
            message = (
                f"the request holds more than {limits.max_json_values} JSON values, "
                f"where an object, an array or a key counts as {_CONTAINER_WEIGHT}"
            )
            raise ApiError(413, message, code="request_too_large")
        if depth < 0:
            break
    # Python gives every character of a string the room of its widest one.
    return max(0, characters) * width + values * _VALUE_BYTES

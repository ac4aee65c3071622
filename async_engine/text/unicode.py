"""Refuses the strings that Python allows and UTF-8 does not."""

from headrace.sampler.validation import InvalidRequest


def check_unicode(param: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{param} holds the lone surrogate U+{ord(text[error.start]):04X}: send valid Unicode",
            param,
        ) from None

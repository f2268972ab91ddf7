"""Make outside text safe to write to a terminal or a log."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Colour codes and carriage returns go, and other control characters are spelt out."""
    if text.isprintable():
        return text
    plain = _COLOUR.sub("", text).replace("\r", "")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), plain)

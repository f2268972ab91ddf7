"""Lark terminals for a string that is written unescaped, from its schema's keywords."""

import re
from typing import Any

from tplocal.core.text.parsers.schema import Branch, listed_values
from tplocal.core.text.parsers.values import as_json

ANY = "/(?s:.*)/"

_DAY = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?(\.[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEXTET = r"[\da-fA-F]{1,4}"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# The formats that OpenAI's strict tools may have.
_STRING_FORMATS = {
    "date": f"{_DAY}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DAY}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN})",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_HEXTET}(:{_HEXTET}){{7}}", f"::({_HEXTET}(:{_HEXTET}){{0,6}})?", f"({_HEXTET}:){{7}}:"]
        + [f"({_HEXTET}:){{{left}}}:({_HEXTET}(:{_HEXTET}){{0,{6 - left}}})?" for left in range(1, 7)]
    ),
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


def regex(pattern: str, ascii_classes: str = "dw") -> str:
    from llguidance import regex_to_lark  # the parsers import this module, and most requests need no grammar

    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def string_terminal(node: Branch) -> str:
    parts = []
    if (values := listed_values(node)) is not None:
        parts.append(f"({' | '.join(map(as_json, values))})")
    if "minLength" in node or "maxLength" in node:
        parts.append(f"/(?s:.{{{int(node.get('minLength', 0))},{_count(node.get('maxLength'))}}})/")
    if "pattern" in node:
        parts.append(regex(_as_full_match(node["pattern"])))
    if node.get("format") in _STRING_FORMATS:
        parts.append(regex(_STRING_FORMATS[node["format"]]))
    return " & ".join(parts) or ANY


def _count(value: Any) -> str:
    return "" if value is None else str(int(value))


def _as_full_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, and Lark's must match the whole."""
    options: list[list[str]] = [[]]
    depth = 0
    for token in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    for tokens in options:
        tokens[:] = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens[:] = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
    return "|".join(map("".join, options))

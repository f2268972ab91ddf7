"""Qwen's XML form of arguments, turned into JSON. It has no types, so the function's schema supplies them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tplocal.core.text.reader import Reader, Reading, Sink

_OPEN, _CLOSE = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_parameters(reader: Reader, schema: object, sink: Sink) -> Reading[None]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    sink("{")
    separator = ""
    while (yield from reader.take(_OPEN)):
        pieces: list[str] = []
        if not (yield from reader.until(pieces.append, ">")):
            return
        yield from reader.take(">")
        yield from reader.take_here("\n")  # the line breaks around a value belong to the format
        name, pieces = "".join(pieces).strip(), []
        types = _types(properties.get(name) if isinstance(properties, Mapping) else None)
        sink(f"{separator}{_json(name)}: ")
        if types == {"string"}:  # it may be a whole file, so it is passed on as it comes
            sink('"')
            end = yield from reader.until(lambda text: sink(_json(text)[1:-1]), f"\n{_CLOSE}", _CLOSE)
            sink('"' if end else "")
        else:
            end = yield from reader.until(pieces.append, f"\n{_CLOSE}", _CLOSE)
            sink(_typed("".join(pieces), types) if end else "")
        if not end:  # cut off: the JSON stays unfinished, so that nobody acts on half a value
            return
        yield from reader.take(_CLOSE)
        separator = ", "
    sink("}")


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type")
    types = {str(each) for each in (named if isinstance(named, list) else [named]) if each}
    branches = schema.get("anyOf") or schema.get("oneOf")
    return types.union(*map(_types, branches if isinstance(branches, list) else ()))


def _typed(text: str, types: set[str]) -> str:
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        # For an optional string, only null is not text.
        if value is None or types - {"null"} != {"string"}:
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return _json(text)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""Read a value as a model spelled it, in JSON, in Python or bare, and give it the type that its schema asks for."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from tplocal.core.text.parsers.schema import Schema, listed_values

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_PYTHON_VALUE = re.compile(r"\[.*\]|\{.*\}|\(.*\)|'.*'", re.DOTALL)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtv0xuU])|\\""")
_MAX_PYTHON_CHARS = 1 << 20  # its syntax tree takes a hundred times as much


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_escaped(text: str) -> str:
    """The inside of a JSON string, for one that streams."""
    return as_json(text)[1:-1]


def read_literal(text: str) -> Any:
    """A value in JSON or in Python. Raises `ValueError` for anything else, and for what could not be sent on."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            value = _read_python(text.strip())
        # This turns tuples into lists. Encoding raises for a lone surrogate.
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError from error


def _read_python(text: str) -> Any:
    if text in ("True", "False", "None"):
        return _CONSTANTS[text.lower()]
    if len(text) > _MAX_PYTHON_CHARS or not _PYTHON_VALUE.fullmatch(text):
        raise ValueError
    # An unknown escape keeps its backslash, as in Python, but without a warning.
    tree = ast.parse(_ESCAPE.sub(lambda match: match[1] or "\\\\", text), mode="eval")
    return ast.literal_eval(_JsonConstants().visit(tree))


class _JsonConstants(ast.NodeTransformer):
    """Models mix the two languages."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def typed_text(text: str, schema: Schema) -> Any:
    """The value that bare text stands for. What fits none of the schema's other types stays the same text."""
    if schema.types == {"string"} or any(text in (listed_values(branch) or ()) for branch in schema.branches):
        return text
    value: Any
    word = text.strip()
    takes_text = schema.allows_type_of(text)
    with suppress(ValueError, RecursionError):
        if not takes_text and word.lower() in _CONSTANTS:
            value = _CONSTANTS[word.lower()]
        elif not takes_text and _NUMBER.fullmatch(word):
            value = int(word) if word.lstrip("+-").isdigit() else read_literal(repr(float(word)))
        else:
            value = read_literal(text)
        if isinstance(value, str) and takes_text:
            return text
        if schema.allows_type_of(value) or not takes_text:
            return conform(value, schema)
    return text


def conform(value: Any, schema: Schema) -> Any:
    """Mend a value of the wrong type, at any depth, where that loses nothing: "3" for 3, or a list in a string."""
    if not schema.types:
        return value
    if isinstance(value, dict):
        return {key: conform(item, schema.member(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [conform(item, schema.item()) for item in value]
    if schema.allows_type_of(value):
        return value
    if isinstance(value, str):
        typed = typed_text(value, schema)
        return typed if schema.allows_type_of(typed) else value
    if isinstance(value, float) and value.is_integer() and "integer" in schema.types:
        return int(value)
    return str(value) if type(value) is int and "string" in schema.types else value


def typed_json(text: str, schema: Schema) -> str | None:
    """JSON that needs no mending is returned as it was written. None if the text is past mending."""
    with suppress(ValueError, RecursionError):
        value = read_literal(text)
        if isinstance(value, float) and "string" in schema.types and not schema.types & {"integer", "number"}:
            return as_json(text)  # a version such as 1.10 keeps its last digit
        mended = as_json(conform(value, schema))
        with suppress(ValueError):
            if as_json(json.loads(text)) == mended:
                return text
        return mended
    return None

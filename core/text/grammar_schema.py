"""Rewrite a tool's schema for enforcing: objects are closed, and what stands in the way of a call may be dropped."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.text.parsers.schema import Schema, resolve_reference

# llguidance recurses along references, and a stack overflow would end the whole process.
MAX_REFERENCE_DEPTH = 600
_MAX_BOUND = 2**53  # generators of schemas write a type's whole range, which llguidance cannot take
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_MAX_SIZE = 2**31 - 1
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not")
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_OPENERS = ("additionalProperties", "patternProperties")
# Definitions are collected anew, and the model has read the descriptions in its prompt.
_UNUSED = ("$defs", "definitions", "$id", "$schema", "description", "title", "default", "examples")
_STRUCTURE = ("$ref", "type", "enum", "const", "required", "properties", "items", "additionalProperties", *_COMBINATORS)


class Rigour(IntEnum):
    """How much of a schema is enforced."""

    ANY_OBJECT = 0
    KEYS = 1
    STRUCTURE = 2  # types, keys and listed values
    LENIENT = 3  # all that llguidance knows
    STRICT = 4


def prepare_schema(parameters: Mapping[str, Any] | None, rigour: Rigour) -> dict[str, Any]:
    """Every `$ref` of the result points into its own `$defs`, so any part of it can be compiled with those."""
    root = {"type": "object", **(parameters or {})}
    if rigour is Rigour.ANY_OBJECT:
        return {"type": "object"}
    if rigour is Rigour.KEYS:
        keys = Schema(root).keys
        return {"type": "object", "properties": {key: {} for key in keys}, "additionalProperties": False}
    schema = prepare_answer_schema(root, rigour)
    if not any(key in schema for key in ("$ref", *_COMBINATORS, *_OPENERS)):  # a tool without parameters
        schema["additionalProperties"] = False
    return schema


def prepare_answer_schema(schema: Mapping[str, Any], rigour: Rigour) -> dict[str, Any]:
    """Unlike a tool's arguments, an answer may be any value. `rigour` is at least `STRUCTURE`."""
    return _Rewriter(schema, rigour).rewrite_root()


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], rigour: Rigour) -> None:
        self._root = root
        self._rigour = rigour
        self._targets: list[tuple[str, bool]] = []  # each reference, and whether its target is to be closed

    def rewrite_root(self) -> dict[str, Any]:
        schema: dict[str, Any] = self._rewrite(self._root, close=True)
        definitions = {}
        for index, (reference, close) in enumerate(self._targets):  # which grows meanwhile
            if index > MAX_REFERENCE_DEPTH:
                raise _too_many_references()
            definitions[str(index)] = self._rewrite(resolve_reference(self._root, reference), close=close)
        return schema | {"$defs": definitions} if definitions else schema

    def _rewrite(self, node: Any, *, close: bool) -> Any:
        if isinstance(node, list):
            return [self._rewrite(each, close=close) for each in node]
        if not isinstance(node, Mapping):
            return node
        # The parts of an intersection each know only some of the keys, so only the whole can be closed.
        parts = [key for key in ("$ref", "properties", "required", "anyOf", "oneOf") if key in node]
        num_parts = len(parts) + (len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0)
        closes_itself = num_parts > 1 or "properties" in node
        close_parts = close and not closes_itself
        result: dict[str, Any] = {}
        for key, value in node.items():
            if self._is_dropped(key, value):
                continue
            if key == "$ref":
                result[key] = self._reference(value, close=close_parts)
            elif key in _COMBINATORS:
                result[key] = self._rewrite(value, close=close_parts)
            elif key in (*_ONE_SCHEMA, "prefixItems"):
                result[key] = self._rewrite(value, close=True)
            elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
                result[key] = {name: self._rewrite(child, close=True) for name, child in value.items()}
            else:
                result[key] = value
        if isinstance(result.get("items"), list):  # a tuple, as drafts before 2020 spell it
            result["prefixItems"] = result["items"]
            result["items"] = result.pop("additionalItems", {})
        return self._closed(node, result) if close and closes_itself else result

    def _closed(self, node: Mapping[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        """An object that names no keys at all is a mapping, and stays open."""
        schema = Schema(node, self._root)
        if not schema.keys or any(branch.get(key) for branch in schema.branches for key in _OPENERS):
            return result
        if any(branch.get("additionalProperties") == {} for branch in schema.branches):
            return result
        listed = [branch.get(key) for branch in schema.branches for key in ("properties", "required")]
        keys = [key for names in listed if isinstance(names, Mapping | list) for key in names if isinstance(key, str)]
        own = result.get("properties")
        properties: dict[str, Any] = {key: {} for key in keys} | (own if isinstance(own, dict) else {})
        return result | {"properties": properties, "additionalProperties": False}

    def _is_dropped(self, key: str, value: object) -> bool:
        if key in _UNUSED or self._rigour is Rigour.STRICT:
            return key in _UNUSED
        if key == "$ref":
            return resolve_reference(self._root, value) is None
        if self._rigour is Rigour.STRUCTURE:
            return key not in _STRUCTURE
        if key in (*_BOUNDS, *_SIZES) and isinstance(value, int | float):
            return abs(value) >= (_MAX_BOUND if key in _BOUNDS else _MAX_SIZE)
        return False

    def _reference(self, reference: Any, *, close: bool) -> str:
        if resolve_reference(self._root, reference) is None:
            message = f"The schema cannot be enforced: its $ref {str(reference)[:200]!r} leads nowhere."
            raise InputError(message, code="unsupported_schema")
        if (reference, close) not in self._targets:
            self._targets.append((reference, close))
        return f"#/$defs/{self._targets.index((reference, close))}"


def has_references(schema: Mapping[str, Any]) -> bool:
    return any(_references(schema))


def check_references(schema: Mapping[str, Any]) -> None:
    # A path through the schema follows each reference at most once, so the sum of their greatest depths bounds it.
    greatest_depths = dict(sorted(_references(schema)))
    if sum(greatest_depths.values()) > MAX_REFERENCE_DEPTH:
        raise _too_many_references()


def _too_many_references() -> InputError:
    return InputError("The schema has too many references.", "Use fewer $defs.", code="unsupported_schema")


def _references(value: object, depth: int = 1) -> Iterator[tuple[str, int]]:
    """Each `$ref` in a schema, with the depth at which it stands."""
    if isinstance(value, Mapping):
        if "$ref" in value:
            yield str(value["$ref"]), depth
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _references(child, depth + 1)

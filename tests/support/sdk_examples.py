"""Examples of the request types that a vendor's SDK declares, so that a new release brings its new shapes along."""

import collections.abc
import datetime
import types
import typing

from typing_extensions import get_type_hints, is_typeddict

_SCALARS = {str: "word", int: 1, float: 1.0, bool: False, datetime.datetime: "2026-01-01T00:00:00Z"}
_MAX_DEPTH = 8


def examples(kind, depth=0):
    """Every alternative of every field comes at least once. The first example of an object has only what it needs."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if kind in (object, typing.Any):
        return [{"type": "object"}]
    if origin is typing.Literal:
        return list(arguments)
    if origin in (typing.Union, types.UnionType):
        return [example for each in arguments for example in examples(each, depth)]
    if origin in (dict, collections.abc.Mapping):
        return [{}]
    if origin and len(arguments) == 1 and origin is not typing.IO:
        return [[example] for example in examples(arguments[0], depth)] or [[]]
    if is_typeddict(kind):
        return _objects(kind, depth) if depth < _MAX_DEPTH else []
    if kind is types.NoneType:
        return [None]
    return [_SCALARS[kind]] if kind in _SCALARS else []  # files and the SDK's own response objects


def _objects(kind, depth):
    fields = {name: examples(each, depth + 1) for name, each in get_type_hints(kind).items()}
    marked = get_type_hints(kind, include_extras=True)
    required = [name for name in fields if "Required[" in str(marked[name]).partition("[")[0] + "["]
    if not all(fields[name] for name in required):
        return []
    least = {name: fields[name][0] for name in fields if name in required or name == "type"}
    varied = [least | {name: value} for name, values in fields.items() for value in values]
    return [least, *(example for example in varied if example != least)]

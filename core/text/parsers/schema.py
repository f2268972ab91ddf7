"""A view of a tool's JSON Schema that sees through references and combinators. It takes any value, valid or not."""

from collections.abc import Iterator, KeysView, Mapping
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

Branch = Mapping[str, Any]  # a schema without `$ref`, `allOf`, `anyOf` or `oneOf`, whose `type` is one name or None

# Combinators multiply, and references may form cycles.
_MAX_BRANCHES = 256
_MAX_STEPS = 4096
_MAX_DEPTH = 32
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_TYPES = (*_TYPE_NAMES.values(), "object")
_IMPLIED_TYPES = {"properties": "object", "items": "array"}


def json_type(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def resolve_reference(root: object, reference: object) -> Any:
    """What a local `$ref` points at, or None."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping | bool) else None


def listed_values(branch: Branch) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def properties_of(branch: Branch) -> Mapping[str, Any]:
    properties = branch.get("properties")
    return properties if isinstance(properties, Mapping) else {}


class Schema:
    def __init__(self, node: Any, root: Any = None) -> None:
        self.node = node
        self.root = node if root is None else root
        self._children: dict[str | None, Schema] = {}
        self._steps = 0

    def at(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    @cached_property
    def branches(self) -> list[Branch]:
        """The disjunctive normal form: a value must fit one of these."""
        typed = (each for branch in self._expand(self.node, 0) for each in _by_type(branch))
        return list(islice(typed, _MAX_BRANCHES))

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if the schema does not say."""
        types = {branch["type"] for branch in self.branches}
        return frozenset(() if None in types else types)

    def allows_type_of(self, value: object) -> bool:
        name = json_type(value)
        return not self.types or name in self.types or (name == "integer" and "number" in self.types)

    @cached_property
    def keys(self) -> KeysView[str]:
        return dict.fromkeys(key for branch in self.branches for key in properties_of(branch)).keys()

    def member(self, key: str) -> "Schema":
        """Of an object's value under this key."""
        slot = key if key in self.keys else ""
        if slot not in self._children:
            nodes = [properties_of(branch)[key] for branch in self.branches if key in properties_of(branch)]
            self._children[slot] = self._any_of(nodes or [each.get("additionalProperties") for each in self.branches])
        return self._children[slot]

    def item(self) -> "Schema":
        """Of an array's item, at any position."""
        if None not in self._children:
            nodes: list[Any] = []
            for branch in self.branches:
                for items in (branch.get("prefixItems"), branch.get("items")):
                    nodes += items if isinstance(items, list) else [items]
            self._children[None] = self._any_of(nodes)
        return self._children[None]

    def _any_of(self, nodes: list[Any]) -> "Schema":
        schemas = [node for node in nodes if isinstance(node, Mapping)]
        return self.at({"anyOf": schemas} if schemas else {})

    def _expand(self, node: Any, depth: int) -> list[Branch]:
        self._steps += 1
        if node is False:
            return []
        if not isinstance(node, Mapping) or depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return [{}]
        factors = [[each] for each in _as_list(node.get("allOf"))]
        factors += [options for key in ("anyOf", "oneOf") if (options := _as_list(node.get(key)))]
        if "$ref" in node:
            factors.append([resolve_reference(self.root, node["$ref"])])
        branches: list[Branch] = [{key: value for key, value in node.items() if key not in _COMBINATORS}]
        for options in factors:
            expanded = [branch for option in options for branch in self._expand(option, depth + 1)]
            merged = (_intersect(left, right) for left in branches for right in expanded)
            branches = list(islice(merged, _MAX_BRANCHES))
        return branches


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _named_types(branch: Branch) -> list[str] | None:
    named = branch.get("type")
    if named == []:  # an intersection that nothing fits
        return []
    return [name for name in (named if isinstance(named, list) else [named]) if name in _TYPES] or None


def _has_type(types: list[str], name: str) -> bool:
    return name in types or (name == "integer" and "number" in types)


def _by_type(branch: Branch) -> Iterator[Branch]:
    types = _named_types(branch)
    if types and branch.get("nullable") is True:  # OpenAPI's spelling
        types.append("null")
    values = listed_values(branch)
    if values is not None:
        rest = {key: value for key, value in branch.items() if key != "const"}
        for name in dict.fromkeys(map(json_type, values)):
            if types is None or _has_type(types, name):
                yield {**rest, "type": name, "enum": [value for value in values if json_type(value) == name]}
        return
    implied = next((name for key, name in _IMPLIED_TYPES.items() if key in branch), None)
    for each in [implied] if types is None else types:
        yield {**branch, "type": each}


def _intersect(left: Branch, right: Branch) -> Branch:
    merged = {**left, **right}
    for key in left.keys() & right.keys():
        first, second = left[key], right[key]
        if key == "type" and (ours := _named_types(left)) is not None and (theirs := _named_types(right)) is not None:
            merged[key] = [name for name in _TYPES if name in ours + theirs]
            merged[key] = [name for name in merged[key] if _has_type(ours, name) and _has_type(theirs, name)]
        elif key == "properties":
            first, second = properties_of(left), properties_of(right)
            both = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
            merged[key] = {**first, **second, **both}
        elif key == "items":
            merged[key] = {"allOf": [first, second]}
        elif key == "required":
            merged[key] = _as_list(first) + [name for name in _as_list(second) if name not in _as_list(first)]
        elif key == "enum":
            merged[key] = [value for value in _as_list(first) if value in _as_list(second)]
        elif key.startswith(("min", "max")) and isinstance(first, int | float) and isinstance(second, int | float):
            merged[key] = max(first, second) if key.startswith("min") else min(first, second)
    return merged

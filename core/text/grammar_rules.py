"""Write llguidance's Lark. Its `%json` holds only JSON to a schema, so other spellings of a value are built here."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

from llguidance import regex_to_lark

from tplocal.core.errors import InputError
from tplocal.core.text.grammar_schema import check_references, has_references
from tplocal.core.text.parsers.schema import Branch, Schema, listed_values, properties_of
from tplocal.core.text.parsers.tagged import Tags
from tplocal.core.text.parsers.values import as_json
from tplocal.core.units import MIB, format_bytes

MAX_GRAMMAR_CHARS = MIB  # all the schemas of one request
ANY = "/(?s:.*)/"
_LINE_BREAKS = r"/\n{1,2}/?"
# With free white space, a model that is unsure writes it until the token limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Tool schemas come from many hands. What cannot be enforced in them is let through, unless the tool is `strict`.
_LENIENT = {"lenient": True, "coerce_one_of": True}
_PARAMETER_BITS = 64  # of a parametric rule
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = r"""/[^\s<>"'=:,{}\[\]\/]{1,128}/"""
_PYTHON_SPELLINGS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}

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
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def too_large() -> InputError:
    message = f"The schemas to enforce are larger than {format_bytes(MAX_GRAMMAR_CHARS)}."
    return InputError(message, "Use smaller ones, or fewer tools.", code="unsupported_schema")


class Rules:
    """One grammar. Its methods return expressions, and add the rules that those refer to."""

    def __init__(self, markers: Mapping[str, int | None], template: str) -> None:
        """`markers` has the id of each that is a special token. No text matches those, so they go by their ids."""
        self.template = template
        self._special_ids = {marker: token for marker, token in markers.items() if token is not None}
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._lines: list[str] = []
        self._num_names = 0
        self._num_chars = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, head: str, body: str) -> str:
        self._lines.append(f"{head}: {body.strip() or as_json('')}")
        self._num_chars += len(self._lines[-1])
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise too_large()
        return head

    def rule(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def choice(self, options: Iterable[str]) -> str:
        listed = list(options)
        if not listed:
            raise InputError("The schema cannot be enforced: no value satisfies it.", code="unsupported_schema")
        return self.rule(" | ".join(listed))

    def lexeme(self, body: str, *, lazy: bool = False) -> str:
        name = self.new_name()
        self.define(f"{name}[lazy]" if lazy else name, self.define(name.upper(), body))
        return name

    def split_at_special(self, text: str) -> tuple[str, str]:
        """The text before the first special token, and the rest."""
        plain = "".join(takewhile(lambda piece: piece not in self._special_ids, self._marker.split(text)))
        return plain, text.removeprefix(plain)

    def literal(self, text: str) -> str:
        """Each marker is a lexeme of its own, since the lexer cannot back out of a longer one that starts with it."""
        ids = self._special_ids
        pieces = filter(None, self._marker.split(text))
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else as_json(piece) for piece in pieces)

    def layout(self, text: str) -> str:
        """Each line break may be missing or doubled, and a space at the start may be missing."""
        lines = f" {_LINE_BREAKS} ".join(map(self.literal, text.removeprefix(" ").split("\n")))
        return f'" "? {lines}' if text.startswith(" ") else lines

    def text_through(self, close: str, body: str = ANY) -> str:
        """Text up to and with a marker. A special token ends the lexeme by itself; plain text needs a lazy one."""
        plain, rest = self.split_at_special(close)
        if body != ANY and not rest:
            body = f"({body}) & ~({ANY} {as_json(close)} {ANY})"
        lexeme = self.lexeme(f"({body}) {as_json(plain)}", lazy=not rest)
        return f"{lexeme} {self.literal(rest)}"

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        check_references(schema)
        options = _JSON_LAYOUT | _LENIENT if lenient else _JSON_LAYOUT
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


class ToolRules:
    """The parts of one tool's arguments. Its schema has been through `prepare_schema`."""

    def __init__(self, rules: Rules, schema: Mapping[str, Any], *, lenient: bool) -> None:
        self.rules = rules
        self.schema = Schema(schema)
        self._lenient = lenient
        self._names: dict[str, str] = {}

    def json(self, schema: Schema) -> str:
        node = schema.node if isinstance(schema.node, Mapping) else {}
        definitions = {"$defs": schema.root.get("$defs", {})} if has_references(node) else {}
        return self.rules.json({**node, **definitions}, lenient=self._lenient)

    def recursive(self, schema: Schema, make_body: Callable[[], str]) -> str:
        """A rule that is made once for each schema, so that its body may come back to it."""
        key = json.dumps(schema.node)
        if key not in self._names:
            self._names[key] = self.rules.new_name()
            self.rules.define(self._names[key], make_body())
        return self._names[key]

    def typed(self, schema: Schema) -> list[Schema]:
        """Alternatives that have one type each."""
        branches: list[Branch] = []
        for branch in schema.branches:
            values = listed_values(branch)
            if values and branch["type"] in ("array", "object"):
                branches += map(_schema_of, values)
            else:
                branches += [{**branch, "type": name} for name in ([branch["type"]] if branch["type"] else _ANY_TYPE)]
        return [schema.at(branch) for branch in branches]

    def scalar(self, schema: Schema) -> str:
        """JSON. Some templates write constants as Python does, and their models follow them."""
        python = _PYTHON_SPELLINGS.get(schema.node["type"], []) if listed_values(schema.node) is None else []
        return self.rules.choice([self.json(schema), *python])

    def raw_string(self, schema: Schema, close: str) -> str:
        """Unescaped text, and the marker after it."""
        return self.rules.text_through(close, _string_terminal(schema.node))

    def items(self, schema: Schema, item: Callable[[Schema], str], separator: str = "") -> str:
        node = schema.node
        prefix = node.get("prefixItems", [])
        rest = node.get("items", {})
        least = node.get("minItems", 0)
        most = len(prefix) if rest is False else node.get("maxItems")
        prefix = (prefix or [rest])[:most]  # the first item has no separator, so it is always spelled out
        expression = ""
        if most is None or most > len(prefix):
            counts = f"{max(0, least - len(prefix))},{'' if most is None else most - len(prefix)}"
            expression = f"({separator} {item(schema.at(rest))}){{{counts}}}"
        for index in reversed(range(len(prefix))):
            expression = self.rules.rule(f"{separator if index else ''} {item(schema.at(prefix[index]))} {expression}")
            expression += "?" if index >= least else ""
        return expression

    def members(self, schema: Schema, entry: Callable[[str, Schema], str], separator: str = "") -> str:
        """An object's entries. `entry` takes an expression for the key."""
        objects = [each for each in self.typed(schema) if each.node["type"] == "object"]
        return self.rules.choice(self._members(each, entry, separator) for each in objects)

    def _members(self, schema: Schema, entry: Callable[[str, Schema], str], separator: str) -> str:
        """In any order, since a model that had to skip a key could not return to it.

        A parametric rule carries a bit for each key that is written. Keys beyond its bits must come in order, if they
        are required, and may otherwise repeat.
        """
        rules = self.rules
        node = schema.node
        properties = {key: value for key, value in properties_of(node).items() if value is not False}
        required = list(dict.fromkeys(node.get("required", ())))
        keys = required + [key for key in properties if key not in required]
        entries = [rules.rule(entry(as_json(key), schema.at(properties.get(key, {})))) for key in keys]
        steps = [(each, f"set_bit({bit}) %if bit_clear({bit})") for bit, each in enumerate(entries[:_PARAMETER_BITS])]
        steps += [(each, "_") for each in entries[max(_PARAMETER_BITS, len(required)) :]]
        others = node.get("additionalProperties", {})
        if others is not False:
            key = rules.lexeme(f"{_ANY_KEY} & ~({' | '.join(map(as_json, keys))})" if keys else _ANY_KEY)
            steps.append((rules.rule(entry(key, schema.at(others))), "_"))
        if not steps:
            return '""'
        last = " ".join(f"{separator} {each}" for each in entries[_PARAMETER_BITS : len(required)]) or '""'
        end = f"{last} %if is_ones([0:{min(len(required), _PARAMETER_BITS)}])" if required else last
        first = rules.new_name()
        later = rules.new_name()
        for name, before in ((first, ""), (later, separator)):
            rules.define(f"{name}::_", " | ".join([end, *(f"{before} {each} {later}::{step}" for each, step in steps)]))
        return f"{first}::0"

    def tagged_arguments(self, tags: Tags, before_key: str, after_key: Callable[[bool], str]) -> str:
        """Parameters as `parsers.tagged` reads them, and the function's closing tag."""
        rules = self.rules
        # A closing tag that is plain text ends a value only if another tag follows, so that a value may quote it. The
        # "<" of that tag is then written with the value's end.
        plain = not any(rules.split_at_special(tag)[1] for tag in (tags.parameter_close, before_key, *tags.closers[:1]))
        gap = f'{_LINE_BREAKS} "<"' if plain else _LINE_BREAKS
        skipped = len("<") if plain else 0
        padding = as_json(tags.padding)

        def string(schema: Schema, nullable: bool) -> str:
            body = _string_terminal(schema.node)
            if body != ANY and nullable:  # as a lexeme of its own, null would lose to a longer string
                body = f'({body}) | "null"'
            if body != ANY and tags.padding:
                body = f"({body}) {padding} | ({body}) & ~({ANY} {padding})"
            if not plain:
                return rules.text_through(tags.parameter_close, body)
            end = f"{as_json(tags.parameter_close)} {gap}"
            body = body if body == ANY else f"({body}) & ~({ANY} {as_json(tags.parameter_close)} {ANY})"
            return rules.lexeme(f"({body}) {end}", lazy=True)

        def value(schema: Schema, nullable: bool) -> str:
            is_string = schema.node["type"] == "string"
            opening = f"{rules.layout(after_key(is_string).removesuffix(tags.padding))} {padding}"
            if is_string:
                return f"{opening} {string(schema, nullable)} {'' if plain else gap}"
            return f"{opening} {self.scalar(schema)} {padding}? {rules.literal(tags.parameter_close)} {gap}"

        def entry(key: str, schema: Schema) -> str:
            nullable = "null" in schema.types and after_key(True) == after_key(False)
            values = self.recursive(schema, lambda: rules.choice(value(each, nullable) for each in self.typed(schema)))
            return f"{rules.literal(before_key[skipped:])} {key} {values}"

        return f"{gap} {self.members(self.schema, entry)} {rules.literal(tags.function_close[skipped:])}"


def _schema_of(value: Any) -> Branch:
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    items = [{"const": item} for item in value]
    return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}


def _string_terminal(node: Branch) -> str:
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

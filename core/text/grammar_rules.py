"""Write llguidance's Lark. Its `%json` holds only JSON to a schema, so other spellings of a value are built here."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.text.grammar_schema import check_references, has_references
from tplocal.core.text.grammar_strings import ANY, string_terminal
from tplocal.core.text.parsers.schema import Branch, Schema, listed_values, properties_of
from tplocal.core.text.parsers.values import as_json
from tplocal.core.units import MIB, format_bytes

MAX_GRAMMAR_CHARS = MIB  # all the schemas of one request
LINE_BREAKS = r"/\n{1,2}/?"
# With free white space, a model that is unsure writes it until the token limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Tool schemas come from many hands. What cannot be enforced in them is let through, unless the tool is `strict`.
_LENIENT = {"lenient": True, "coerce_one_of": True}
_PARAMETER_BITS = 64  # of a parametric rule
_MAX_POSITIONS = 300  # in all of a tool's tuples. Each nests a rule, and llguidance recurses along them
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = r"""/[^\s<>"'=:,{}\[\]\/]{1,128}/"""
_PYTHON_SPELLINGS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}

Entry = Callable[[str, Schema], str]  # takes an expression for the key, and the value's schema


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
        self._rule_names: dict[str, str] = {}
        self._lexeme_names: dict[tuple[str, bool], str] = {}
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
        """Tools have much in common, and llguidance takes only so many symbols, so equal rules are made once."""
        if body not in self._rule_names:
            self._rule_names[body] = self.define(self.new_name(), body)
        return self._rule_names[body]

    def choice(self, options: Iterable[str]) -> str:
        listed = list(options)
        if not listed:
            raise InputError("The schema cannot be enforced: no value satisfies it.", code="unsupported_schema")
        return self.rule(" | ".join(listed))

    def lexeme(self, body: str, *, lazy: bool = False) -> str:
        if (body, lazy) not in self._lexeme_names:
            name = self._lexeme_names[body, lazy] = self.new_name()
            self.define(f"{name}[lazy]" if lazy else name, self.define(name.upper(), body))
        return self._lexeme_names[body, lazy]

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
        lines = f" {LINE_BREAKS} ".join(map(self.literal, text.removeprefix(" ").split("\n")))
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
        self._num_positions = 0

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
        return self.rules.text_through(close, string_terminal(schema.node))

    def items(self, schema: Schema, item: Callable[[Schema], str], separator: str = "") -> str:
        node = schema.node
        prefix = node.get("prefixItems", [])
        rest = node.get("items", {})
        least = node.get("minItems", 0)
        most = len(prefix) if rest is False else node.get("maxItems")
        prefix = (prefix or [rest])[:most]  # the first item has no separator, so it is always spelled out
        self._num_positions += len(prefix)
        if self._num_positions > _MAX_POSITIONS:
            raise InputError("The schema has too many tuple items.", code="unsupported_schema")
        expression = ""
        if most is None or most > len(prefix):
            counts = f"{max(0, least - len(prefix))},{'' if most is None else most - len(prefix)}"
            expression = f"({separator} {item(schema.at(rest))}){{{counts}}}"
        for index in reversed(range(len(prefix))):
            expression = self.rules.rule(f"{separator if index else ''} {item(schema.at(prefix[index]))} {expression}")
            expression += "?" if index >= least else ""
        return expression

    def members(self, schema: Schema, entry: Entry, separator: str = "", final_entry: Entry | None = None) -> str:
        """An object's entries. `final_entry` is another way to write one after which the object could end."""
        objects = [each for each in self.typed(schema) if each.node["type"] == "object"]
        return self.rules.choice(self._members(each, entry, separator, final_entry) for each in objects)

    def _members(self, schema: Schema, entry: Entry, separator: str, final_entry: Entry | None) -> str:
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
        for bit, key in enumerate(keys[:_PARAMETER_BITS]):
            if final_entry and (final := final_entry(as_json(key), schema.at(properties.get(key, {})))):
                steps.append((rules.rule(final), f"set_bit({bit}) %if {_only_missing(bit, len(required))}"))
        others = node.get("additionalProperties", {})
        if others is not False:
            key = rules.lexeme(f"{_ANY_KEY} & ~({' | '.join(map(as_json, keys))})" if keys else _ANY_KEY)
            steps.append((rules.rule(entry(key, schema.at(others))), "_"))
            if final_entry and not required and (final := final_entry(key, schema.at(others))):
                steps.append((rules.rule(final), "_"))
        if not steps:
            return '""'
        last = " ".join(f"{separator} {each}" for each in entries[_PARAMETER_BITS : len(required)]) or '""'
        end = f"{last} %if is_ones([0:{min(len(required), _PARAMETER_BITS)}])" if required else last
        first = rules.new_name()
        later = rules.new_name()
        for name, before in ((first, ""), (later, separator)):
            rules.define(f"{name}::_", " | ".join([end, *(f"{before} {each} {later}::{step}" for each, step in steps)]))
        return f"{first}::0"


def _only_missing(bit: int, num_required: int) -> str:
    """The condition that this key is unwritten, and that no other required one is."""
    condition = f"bit_clear({bit})"
    for start, end in ((0, min(bit, num_required)), (bit + 1, min(num_required, _PARAMETER_BITS))):
        if start < end:
            condition = f"and({condition}, is_ones([{start}:{end}]))"
    return condition


def _schema_of(value: Any) -> Branch:
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    items = [{"const": item} for item in value]
    return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}

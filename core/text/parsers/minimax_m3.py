"""MiniMax-M3's tool calls: nested elements named after their keys. A token sets each tag apart from text."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.schema import Schema
from tplocal.core.text.parsers.tagged import INSIDE_TAG, read_attributes
from tplocal.core.text.parsers.tool_format import Layout, MarkedToolFormat
from tplocal.core.text.parsers.values import as_json, json_escaped, typed_text

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_TAG = "]<]minimax[>["
_OPEN = f"{_TAG}<tool_call>"
_CLOSE = f"{_TAG}</tool_call>"
_INVOKE = f"{_TAG}<invoke name="
_INVOKE_CLOSE = f"{_TAG}</invoke>"
_ITEM = "item"


class MiniMaxM3Format(MarkedToolFormat):
    layout = Layout(_OPEN, "\n", "\n", f"\n{_CLOSE}")
    markers = (_TAG, "<tool_call>", "</tool_call>")
    bare_openers = (_INVOKE,)
    closers = (_INVOKE_CLOSE, _CLOSE)

    def matches(self, template: str) -> bool:
        return "tools" in template and _TAG in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        yield from scanner.accept_all(_OPEN)
        if (yield from scanner.accept_exact(_INVOKE)) and (head := (yield from read_attributes(scanner))):
            schema = out.begin_call(head.name)
            complete = yield from self._parse_arguments(scanner, out, schema)
            out.end_call(complete=complete)

    def _parse_arguments(self, scanner: Scanner, out: CallWriter, schema: Schema) -> Scan[bool]:
        out.write_arguments("{")
        separator = ""
        yield from scanner.skip_space()
        while not (yield from scanner.peek(*self.closers, _INVOKE)) and (scanner.buffer or scanner.cut_off):
            key = yield from _read_tag(scanner)
            if not key or key.startswith("/"):
                return False
            out.write_arguments(f"{separator}{as_json(key)}: ")
            if not (yield from _parse_value(scanner, out, schema.member(key))):
                return False
            separator = ", "
            yield from scanner.accept_all(f"{_TAG}</{key}>")
        out.write_arguments("}")
        return True

    def call_head(self, name: str) -> str:
        return f'{_INVOKE}"{name}">'

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return f"{_M3Grammar(tool).members(tool.schema)} {tool.rules.literal(_INVOKE_CLOSE)}"


@dataclass
class _Element:
    name: str
    text: str = ""
    children: list["_Element"] = field(default_factory=list)

    def value(self, schema: Schema) -> Any:
        names = {child.name for child in self.children}
        if names == {_ITEM} and _ITEM not in schema.keys:
            return [child.value(schema.item()) for child in self.children]
        if names:
            return {child.name: child.value(schema.member(child.name)) for child in self.children}
        if not (self.text.strip() or schema.allows_type_of("")):
            return [] if "array" in schema.types else {} if "object" in schema.types else None
        return typed_text(self.text, schema)


def _read_tag(scanner: Scanner) -> Scan[str | None]:
    if not (yield from scanner.accept_exact(f"{_TAG}<")):
        return None
    name = yield from scanner.read_run(INSIDE_TAG)
    return name if (yield from scanner.accept_exact(">")) else None


def _parse_value(scanner: Scanner, out: CallWriter, schema: Schema) -> Scan[bool]:
    """Reads up to the element's closing tag."""
    if schema.types == {"string"}:  # it may be a whole file, so it streams
        out.write_arguments('"')
        end = yield from scanner.stream_until(
            lambda text: out.write_arguments(json_escaped(text)), _TAG, drop_cut_marker=True
        )
        out.write_arguments('"' if end else "")
        return bool(end)
    stack = [_Element("")]
    while True:
        stack[-1].text, _ = yield from scanner.read_until(_TAG)
        if len(stack) == 1 and (yield from scanner.peek(f"{_TAG}</")):
            break
        name = yield from _read_tag(scanner)
        if not name:
            return False
        if name.startswith("/"):
            stack.pop()
        else:
            stack[-1].children.append(_Element(name))
            stack.append(stack[-1].children[-1])
    with suppress(RecursionError):
        out.write_arguments(as_json(stack[0].value(schema)))
        return True
    return False


class _M3Grammar:
    def __init__(self, tool: "ToolRules") -> None:
        self._tool = tool

    def members(self, schema: Schema) -> str:
        return self._tool.members(schema, self._element)

    def _element(self, key: str, schema: Schema) -> str:
        tool = self._tool
        value = tool.recursive(schema, lambda: " | ".join(map(self._typed_value, tool.typed(schema))))
        return f'{tool.rules.literal(_TAG)} "<" {key} ">" {value} "<" "/" {key} ">"'

    def _typed_value(self, schema: Schema) -> str:
        """With the token that starts the closing tag."""
        tool = self._tool
        if "string" in schema.types:
            return tool.raw_string(schema, _TAG)
        if "object" in schema.types:
            inner = self.members(schema)
        elif "array" in schema.types:
            inner = tool.items(schema, lambda item: self._element(as_json(_ITEM), item))
        else:
            inner = tool.scalar(schema)
        return f"{inner} {tool.rules.literal(_TAG)}"

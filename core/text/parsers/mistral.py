"""Mistral's two formats of tool call."""

import re
from typing import TYPE_CHECKING

from tplocal.core.text.parsers.json_calls import parse_json_calls, parse_named_call
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tool_format import JsonObjectFormat, Layout, MarkedToolFormat

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_CALLS = "[TOOL_CALLS]"
_ARGUMENTS = "[ARGS]"
_CALL_ID = "[CALL_ID]"
_WORD = re.compile(r"[^\s\[{]*")


class _MistralParser(MarkedToolFormat):
    """It accepts both formats."""

    markers = (_CALLS, _ARGUMENTS, _CALL_ID)

    def matches(self, template: str) -> bool:
        return "tools" in template and _CALLS in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        yield from scanner.accept_all(_CALLS)
        name = yield from scanner.read_run(_WORD)
        if not name:
            yield from parse_json_calls(scanner, out, (_CALLS,))
            return
        if (yield from scanner.accept(_CALL_ID)):
            yield from scanner.read_run(_WORD)
        yield from scanner.accept_all(_ARGUMENTS)
        if (yield from scanner.peek("{")):
            yield from parse_named_call(scanner, out, name, (_CALLS,))


class MistralFormat(_MistralParser, JsonObjectFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`"""

    layout = Layout(_CALLS, " [", ", ", "]")

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return rf'" "? {tool.json(tool.schema)} (", \"id\": \"" /[a-zA-Z0-9]{{9}}/ "\"")? "}}"'


class MistralArgsFormat(_MistralParser):
    """`[TOOL_CALLS]NAME[ARGS]{...}`, once for each call. Some releases put an id after the name."""

    layout = Layout(_CALLS, between=_CALLS)

    def matches(self, template: str) -> bool:
        return super().matches(template) and _ARGUMENTS in template

    def call_head(self, name: str) -> str:
        return name

    def call_trigger(self, name: str) -> str:
        return _CALLS + name

    def arguments_grammar(self, tool: "ToolRules") -> str:
        rules = tool.rules
        call_id = f"({rules.literal(_CALL_ID)} /[a-zA-Z0-9]{{9}}/)?" if _CALL_ID in rules.template else ""
        return f"{call_id} {rules.literal(_ARGUMENTS)} {tool.json(tool.schema)}"

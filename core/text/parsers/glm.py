"""GLM's tool calls, from 4.5 on. Later releases leave out the line breaks between the tags."""

import re
from typing import TYPE_CHECKING

from tplocal.core.text.grammar_tagged import TaggedGrammar
from tplocal.core.text.parsers.hermes import CLOSE, OPEN
from tplocal.core.text.parsers.json_calls import parse_json_calls, parse_named_call
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tagged import INSIDE_TAG, Key, Tags, parse_tagged_call, split_fused_name
from tplocal.core.text.parsers.tool_format import Layout, MarkedToolFormat

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_KEY_OPEN = "<arg_key>"
_KEY_CLOSE = "</arg_key>"
_VALUE_OPEN = "<arg_value>"
_VALUE_CLOSE = "</arg_value>"
_BEFORE_ARGUMENTS = re.compile(r"[^<>{\n]*")


class _GlmTags(Tags):
    def read_key(self, scanner: Scanner) -> Scan[Key | None]:
        yield from scanner.accept_all(_KEY_OPEN, OPEN)
        name = (yield from scanner.read_run(INSIDE_TAG)).strip()
        return Key(name) if name and (yield from _skip_to_value(scanner)) else None


def _skip_to_value(scanner: Scanner) -> Scan[bool]:
    """Models double the key's closing tag, and leave out either that or the value's opening one."""
    found = False
    while True:
        start = scanner.mark()
        tag = yield from scanner.accept(_KEY_CLOSE, _VALUE_OPEN)
        if not tag:
            if scanner.accept_cut(_KEY_CLOSE, _VALUE_OPEN):
                return False
            scanner.rewind(start)
        if tag != _KEY_CLOSE:
            return found or bool(tag)
        found = True


_TAGS = _GlmTags(OPEN, CLOSE, OPEN, CLOSE, _KEY_OPEN, _VALUE_CLOSE, own_lines=False)


class GlmFormat(MarkedToolFormat):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`"""

    layout = Layout(OPEN, between=f"\n{OPEN}")
    markers = (OPEN, CLOSE, _KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN, _VALUE_CLOSE)
    stop_markers = ("<|observation|>",)
    closers = (CLOSE,)

    def matches(self, template: str) -> bool:
        return all(word in template for word in ("tools", OPEN, _KEY_OPEN))

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        yield from scanner.accept_all(OPEN)
        name = (yield from scanner.read_run(_BEFORE_ARGUMENTS)).strip()
        yield from scanner.skip_space()
        offered = out.offered_name(name)
        if not name:
            yield from parse_json_calls(scanner, out, self.closers)
        elif offered and (yield from scanner.peek("{")):
            yield from parse_named_call(scanner, out, name, self.closers)
        elif offered and (yield from scanner.peek(OPEN)):  # in place of the first key's opening tag
            start = scanner.mark()
            key = yield from _TAGS.read_key(scanner)
            if key is None:
                scanner.rewind(start)
            yield from parse_tagged_call(scanner, out, _TAGS, name, key)
        elif (yield from scanner.peek(_KEY_CLOSE)):
            name, key = split_fused_name(name, out)
            if key and (yield from _skip_to_value(scanner)):
                yield from parse_tagged_call(scanner, out, _TAGS, name, key)
        else:
            tag = yield from scanner.peek(_KEY_OPEN, CLOSE)
            ends_here = scanner.at_eof and _KEY_OPEN.startswith(scanner.buffer)
            if (offered and (tag or ends_here)) or (tag == _KEY_OPEN and " " not in name):
                yield from parse_tagged_call(scanner, out, _TAGS, name, None)

    def call_head(self, name: str) -> str:
        return name

    def call_trigger(self, name: str) -> str:
        return OPEN + name

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return TaggedGrammar(tool, _TAGS, _KEY_OPEN, lambda is_string: f"{_KEY_CLOSE}\n{_VALUE_OPEN}").arguments()

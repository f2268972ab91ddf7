"""DeepSeek's tool calls up to V3.1. Later releases write XML."""
# ruff: noqa: RUF001, RUF002 (the tokens have wide bars)

import re
from typing import TYPE_CHECKING

from tplocal.core.text.parsers import hermes
from tplocal.core.text.parsers.json_calls import parse_named_call
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tool_format import Layout, MarkedToolFormat

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
_CALLS_END = "<｜tool▁calls▁end｜>"
_BEGIN = "<｜tool▁call▁begin｜>"
_END = "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_FENCE = "```"
_NAME = re.compile(r"[^\s<{`]*")


class DeepSeekFormat(MarkedToolFormat):
    """V3.1's `<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>`. The parser accepts V3's too."""

    layout = Layout(_CALLS_BEGIN, between=f"{_END}\n", after=f"{_END}{_CALLS_END}")
    markers = (_CALLS_BEGIN, _CALLS_END, _BEGIN, _END, _SEPARATOR)
    # Some of these templates cannot write a past call, and the prompt then asks for Hermes' format.
    bare_openers = (_BEGIN, hermes.OPEN)
    closers = (_END, _CALLS_END, hermes.CLOSE)

    def matches(self, template: str) -> bool:
        return _BEGIN in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        if (yield from scanner.peek(hermes.OPEN)):
            yield from hermes.HermesFormat().parse_calls(scanner, out)
            return
        yield from scanner.accept_all(_CALLS_BEGIN, _BEGIN)
        name = yield from scanner.read_run(_NAME)
        yield from scanner.accept_all(_SEPARATOR)
        if name == "function":
            name = (yield from scanner.read_run(_NAME)) or name
        fenced = yield from scanner.accept_all(f"{_FENCE}json", _FENCE, _SEPARATOR)
        if name and (yield from scanner.peek("{")):
            yield from parse_named_call(scanner, out, name, (_END, _FENCE))
            if fenced:
                yield from scanner.accept(_FENCE)

    def call_head(self, name: str) -> str:
        return f"{_BEGIN}{name}{_SEPARATOR}"


class DeepSeekFencedFormat(DeepSeekFormat):
    """V3 and R1 write `function<｜tool▁sep｜>NAME`, and the arguments in a Markdown block."""

    def matches(self, template: str) -> bool:
        return super().matches(template) and f"{_FENCE}json" in template

    def call_head(self, name: str) -> str:
        return f"{_BEGIN}function{_SEPARATOR}{name}\n{_FENCE}json"

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return rf'"\n" {tool.json(tool.schema)} "\n{_FENCE}"'

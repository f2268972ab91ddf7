"""Harmony, gpt-oss's format. The output is a run of messages, and each one's header names a channel or a function."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from tplocal.core.text.parsers.json_calls import parse_named_call
from tplocal.core.text.parsers.parts import PartKind, PartWriter
from tplocal.core.text.parsers.reasoning import IN_HEADER, ReasoningFormat
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tool_format import Layout, ToolFormat
from tplocal.core.text.parsers.values import as_json, typed_text

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import Rules, ToolRules

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_STOPS = ("<|return|>", "<|call|>")
_MESSAGE_ENDS = (_END, _START, _CHANNEL, *_STOPS)
_FUNCTIONS = "functions."
_FINAL = f"{_CHANNEL}final{_MESSAGE}"


class HarmonyAnalysisChannel(ReasoningFormat):
    """Analysis may come between any two messages, so it is `HarmonyFormat.parse` that picks it out."""

    close = _END

    def skip_to_answer(self, prompt: str) -> str:
        return _FINAL

    def grammar(self, rules: "Rules", prompt_end: str) -> str:
        if not prompt_end.endswith(IN_HEADER):
            return ""
        header = rules.literal(f"{_CHANNEL}analysis{_MESSAGE}")
        return f"({header} {rules.text_through(_END)} {rules.literal(IN_HEADER)})?"


class HarmonyFormat(ToolFormat):
    layout = Layout(f"to={_FUNCTIONS}")
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    stop_markers = _STOPS
    reasoning = HarmonyAnalysisChannel()

    def matches(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def visible_markers(self, has_token: Callable[[str], bool]) -> tuple[str, ...]:
        # Other models end their turns with some of the same tokens, and there they must stay hidden.
        return self.markers if has_token(_CHANNEL) else ()

    def parse(self, scanner: Scanner, out: PartWriter, prompt_end: str) -> Scan[None]:
        """Headers must be parsed whether or not tools were offered."""
        yield from _MessageParser(scanner, out).parse(in_header=prompt_end.endswith(IN_HEADER))

    def call_head(self, name: str) -> str:
        return name

    def call_trigger(self, name: str) -> str:
        return self.layout.open + name

    def arguments_grammar(self, tool: "ToolRules") -> str:
        """The channel may come before the recipient or after it, and the content's type is written in several ways."""
        literal = tool.rules.literal
        channel = f'({literal(_CHANNEL)} ("commentary" | "analysis"))?'
        content_type = f'(" "? {literal(_CONSTRAIN)} "json" | " " "json")?'
        return f"{channel} {content_type} {literal(_MESSAGE)} {tool.json(tool.schema)}"

    def turn_grammar(self, rules: "Rules", calls: Mapping[str, str], *, parallel: bool) -> str:
        channel = rules.literal(f"{_CHANNEL}commentary")
        return f'({channel})? " " {super().turn_grammar(rules, calls, parallel=parallel)}'

    def answer_header_grammar(self, rules: "Rules", prompt_end: str) -> str:
        return rules.literal(_FINAL) if prompt_end.endswith(IN_HEADER) else ""


class _MessageParser:
    def __init__(self, scanner: Scanner, out: PartWriter) -> None:
        self._scanner = scanner
        self._out = out
        self._kinds_written: set[PartKind] = set()

    def parse(self, *, in_header: bool) -> Scan[None]:
        if not in_header:  # the prompt has begun the answer
            yield from self._parse_body("text")
        while True:
            self._out.in_reasoning = None
            header, complete = yield from self._scanner.read_until(_MESSAGE)
            if not complete:
                if not re.match(r"\s*(<\||to=|$)", header):  # a model that ignored the format
                    self._write("text", header)
                return
            yield from self._scanner.accept_exact(_MESSAGE)
            if recipient := re.search(r"\bto=([^\s<]+)", header):
                yield from self._parse_call(recipient[1].removeprefix(_FUNCTIONS))
            else:
                yield from self._parse_body("reasoning" if f"{_CHANNEL}analysis" in header else "text")

    def _parse_body(self, kind: PartKind) -> Scan[None]:
        self._out.in_reasoning = kind == "reasoning"
        if kind in self._kinds_written:
            self._out.write(kind, "\n\n")
        yield from self._scanner.stream_until(partial(self._write, kind), *_MESSAGE_ENDS)

    def _write(self, kind: PartKind, text: str) -> None:
        self._kinds_written.add(kind)
        self._out.write(kind, text)

    def _parse_call(self, name: str) -> Scan[None]:
        scanner = self._scanner
        out = self._out
        out.in_reasoning = False
        yield from scanner.skip_space()
        schema = out.schemas.get(name)
        if name and out.schemas and (yield from scanner.peek("{")):
            yield from parse_named_call(scanner, out, name, _MESSAGE_ENDS)
            yield from scanner.read_until(*_MESSAGE_ENDS)
        elif schema and len(schema.keys) <= 1:  # bare text, such as a patch, can only be the one argument
            text, end = yield from scanner.read_until(*_MESSAGE_ENDS)
            complete = bool(end) or not scanner.cut_off
            arguments = {key: typed_text(text, schema.member(key)) for key in schema.keys}
            out.begin_call(name)
            out.write_arguments(as_json(arguments) if complete else "{")
            out.end_call(complete=complete)
        else:
            # gpt-oss was trained on built-in tools, and may call them where none is offered. That shows as reasoning.
            out.write("reasoning", f"\n\n{name}: ")
            yield from scanner.stream_until(partial(out.write, "reasoning"), *_MESSAGE_ENDS)

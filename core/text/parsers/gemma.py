"""Gemma 4's tool calls. Keys are bare, and strings lie unescaped between special tokens; both become JSON here."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tplocal.core.text.parsers.json_calls import read_json
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.reasoning import GEMMA_THOUGHT
from tplocal.core.text.parsers.scanner import Scan, Scanner, Sink
from tplocal.core.text.parsers.schema import Schema
from tplocal.core.text.parsers.tool_format import Layout, MarkedToolFormat
from tplocal.core.text.parsers.values import as_json, conform, json_escaped, typed_json, typed_text

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_OPEN = "<|tool_call>"
_CLOSE = "<tool_call|>"
_QUOTE = '<|"|>'
_CALL = "call:"
_NAME = re.compile(r"[^\s{(<]*")
_KEY = re.compile(r"[\w$.-]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_COMMA = '","'  # in Lark


class GemmaFormat(MarkedToolFormat):
    """`<|tool_call>call:NAME{key:<|"|>text<|"|>}<tool_call|>`"""

    layout = Layout(_OPEN, between=_CLOSE + _OPEN, after=_CLOSE)
    markers = (_OPEN, _CLOSE, _QUOTE)
    stop_markers = ("<turn|>", "<|tool_response>")
    reasoning = GEMMA_THOUGHT
    bare_openers = (_CALL,)
    closers = (_CLOSE,)

    def matches(self, template: str) -> bool:
        return "tools" in template and _OPEN in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        opened = yield from scanner.accept_all(_OPEN)
        announced = yield from scanner.accept_exact(_CALL, ":")
        name = yield from scanner.read_run(_NAME)
        if not (out.offered_name(name) or (name and opened and announced)):
            return
        if opened:
            yield from scanner.skip_space()
        if (yield from scanner.peek("{", "(" if opened else "")):
            schema = out.begin_call(name)
            complete = yield from _ArgumentParser(scanner, out.write_arguments).parse(schema)
            out.end_call(complete=complete)

    def call_head(self, name: str) -> str:
        return f"{_CALL}{name}{{"

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return f'{_GemmaGrammar(tool).members(tool.schema)} "}}"'


@dataclass
class _Container:
    closer: str
    schema: Schema
    size: int = 0


class _ArgumentParser:
    """It keeps a stack of its own, since a model that is stuck may open brackets until the token limit."""

    def __init__(self, scanner: Scanner, sink: Sink) -> None:
        self._scanner = scanner
        self._sink = sink
        self._stack: list[_Container] = []

    def parse(self, schema: Schema) -> Scan[bool]:
        """Stream one object as JSON. Returns False if the input or the call ends inside a value."""
        scanner = self._scanner
        self._push(scanner.consume(1), schema)
        while self._stack:
            container = self._stack[-1]
            yield from scanner.accept_all(",")
            # The call's closing tag stands in for its last brace.
            forgotten = len(self._stack) == 1 and (yield from scanner.peek(_CLOSE))
            if forgotten or (yield from scanner.accept_exact(container.closer)):
                self._sink("]" if self._stack.pop().closer == "]" else "}")
                continue
            if not scanner.buffer or (yield from scanner.peek(_CLOSE)):
                return False
            self._sink(", " if container.size else "")
            container.size += 1
            if container.closer == "]":
                schema = container.schema.item()
            elif (key := (yield from self._read_key())) is not None:
                self._sink(f"{as_json(key)}: ")
                schema = container.schema.member(key)
            else:
                return False
            if not (yield from self._parse_value(schema)):
                return False
        return True

    def _push(self, bracket: str, schema: Schema) -> None:
        self._stack.append(_Container(_CLOSERS[bracket], schema))
        self._sink("[" if bracket == "[" else "{")

    def _read_key(self) -> Scan[str | None]:
        scanner = self._scanner
        if quote := (yield from scanner.accept_exact(_QUOTE, '"', "'")):
            key, _ = yield from scanner.read_until(quote, _CLOSE)
            yield from scanner.accept_exact(quote)
        else:
            key, _ = yield from scanner.read_until(":", "=", _QUOTE, _CLOSE)
            key = key.strip()
        return key if (yield from scanner.accept(":", "=")) else None

    def _parse_value(self, schema: Schema) -> Scan[bool]:
        scanner = self._scanner
        if bracket := (yield from scanner.accept("{", "[")):
            self._push(bracket, schema)
            return True
        if (yield from scanner.peek('"', "'")):
            value = typed_json((yield from read_json(scanner)) or "", schema)
            self._sink(value or "")
            return value is not None
        if not (yield from scanner.accept_exact(_QUOTE)):
            return (yield from self._parse_bare_value(schema))
        if schema.allows_type_of(""):  # it may be a whole file, so it streams
            self._sink('"')
            complete = yield from self._stream_string(lambda text: self._sink(json_escaped(text)))
            self._sink('"' if complete else "")
        else:
            pieces: list[str] = []
            complete = yield from self._stream_string(pieces.append)
            self._sink(as_json(conform("".join(pieces), schema)) if complete else "")
        return complete

    def _stream_string(self, sink: Sink) -> Scan[bool]:
        """A quote that no punctuation follows is the string's own text."""
        scanner = self._scanner
        while (yield from scanner.stream_until(sink, _QUOTE, drop_cut_marker=True)):
            start = scanner.mark()
            yield from scanner.accept_exact(_QUOTE)
            yield from scanner.skip_space()
            if not scanner.buffer or (yield from scanner.peek(",", self._stack[-1].closer, _CLOSE)):
                return True
            sink(scanner.text_since(start))
        return False

    def _parse_bare_value(self, schema: Schema) -> Scan[bool]:
        """A number or a constant, or a string that lacks its opening quote, and perhaps its closing one."""
        scanner = self._scanner
        closer = self._stack[-1].closer
        start = scanner.mark()
        while True:
            _, end = yield from scanner.read_until(",", closer, _QUOTE, _CLOSE)
            if end not in (",", closer) or closer == "]" or (yield from self._ends_member()):
                break
            scanner.consume(1)
        text = scanner.text_since(start)
        if end == _QUOTE:
            yield from scanner.accept_exact(_QUOTE)
            self._sink(as_json(conform(text, schema)))
        elif end:
            word = text.strip()
            self._sink("null" if word in ("null", "None") else as_json(typed_text(word, schema)))
        return bool(end)

    def _ends_member(self) -> Scan[bool]:
        """Whether the comma or the brace that comes next is punctuation, and not part of a string."""
        scanner = self._scanner
        start = scanner.mark()
        is_comma = scanner.consume(1) == ","
        yield from scanner.skip_space()
        if is_comma:
            is_word = yield from scanner.read_run(_KEY)
            follows = (yield from scanner.accept(":", "=")) if is_word else True
        else:
            follows = len(self._stack) > 1 or (yield from scanner.peek(_CLOSE, _OPEN, _CALL))
        ends = bool(follows) or not scanner.buffer
        scanner.rewind(start)
        return ends


class _GemmaGrammar:
    def __init__(self, tool: "ToolRules") -> None:
        self._tool = tool

    def members(self, schema: Schema) -> str:
        def entry(key: str, value: Schema) -> str:
            return f'{key} ":" {self._value(value)}'

        return self._tool.members(schema, entry, separator=_COMMA)

    def _value(self, schema: Schema) -> str:
        return self._tool.recursive(schema, lambda: " | ".join(map(self._typed_value, self._tool.typed(schema))))

    def _typed_value(self, schema: Schema) -> str:
        tool = self._tool
        if "string" in schema.types:
            return f"{tool.rules.literal(_QUOTE)} {tool.raw_string(schema, _QUOTE)}"
        if "object" in schema.types:
            return f'"{{" {self.members(schema)} "}}"'
        if "array" in schema.types:
            return f'"[" {tool.items(schema, self._value, separator=_COMMA)} "]"'
        return tool.scalar(schema)

"""Harmony, gpt-oss's format. The output is a run of messages, and each one's header names a channel or a function."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tplocal.core.text.chat_request import Message, Tool
from tplocal.core.text.parsers.parts import PartKind, PartWriter
from tplocal.core.text.parsers.reasoning import ReasoningFormat, ReasoningParser, Terminal
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tool_format import ToolFormat, as_json

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_STOPS = ("<|return|>", "<|call|>")
_MESSAGE_ENDS = (_END, _START, _CHANNEL, *_STOPS)
_FUNCTIONS = "functions."
# gpt-oss always reasons, at one of three efforts.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class HarmonyAnalysisChannel(ReasoningFormat):
    """Analysis may come between any two messages, so it is `HarmonyFormat.parse` that picks it out."""

    close = _END

    def parser(self, prompt_end: str) -> ReasoningParser:
        return _PassThrough()

    def skip_to_answer(self, prompt: str) -> str:
        return f"{_CHANNEL}final{_MESSAGE}"

    def grammar(self, template: str, prompt_end: str, terminal: Terminal) -> str:
        return f'({terminal(_CHANNEL)} "analysis" {terminal(_MESSAGE)} thought {terminal(_START)} "assistant")?'


class _PassThrough:
    in_reasoning = None

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        return "", text


class HarmonyFormat(ToolFormat):
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    stop_markers = _STOPS
    reasoning = HarmonyAnalysisChannel()

    def matches(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def visible_markers(self, has_token: Callable[[str], bool]) -> tuple[str, ...]:
        # Other models end their turns with some of the same tokens, and there they must stay hidden.
        return self.markers if has_token(_CHANNEL) else ()

    def template_messages(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Sequence[Message]:
        return list(_one_call_per_message(messages))

    def template_variables(self, variables: Mapping[str, Any], tools: Sequence[Tool]) -> dict[str, Any]:
        result = super().template_variables(variables, tools)
        effort = result.get("reasoning_effort", "none" if result.get("enable_thinking") is False else None)
        if isinstance(effort, str):
            result["reasoning_effort"] = _EFFORTS.get(effort, effort)
        return result

    def parse(self, scanner: Scanner, out: PartWriter, prompt_end: str) -> Scan[None]:
        """Headers must be parsed whether or not tools were offered."""
        yield from _MessageParser(scanner, out).parse(in_header=prompt_end.endswith(f"{_START}assistant"))

    def call_grammar(self, name: str, arguments_rule: str, terminal: Terminal) -> str:
        header = f"{terminal(_CHANNEL)} {as_json(f'commentary to={_FUNCTIONS}{name} ')}"
        return f'{header} {terminal(_CONSTRAIN)} "json" {terminal(_MESSAGE)} {arguments_rule}'

    def calls_grammar(self, parallel: bool, terminal: Terminal) -> str:
        return "call"  # a call ends the turn

    def answer_header_grammar(self, terminal: Terminal) -> str:
        return f'{terminal(_CHANNEL)} "final" {terminal(_MESSAGE)}'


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
        self._out.in_reasoning = False
        if self._out.schemas:
            self._out.begin_call(name)
            sink = partial(self._out.write, "arguments")
        else:
            # gpt-oss was trained on built-in tools, and may call them where none is offered. That shows as reasoning.
            sink = partial(self._out.write, "reasoning")
            sink(f"\n\n{name}: ")
        yield from self._scanner.skip_space()
        if (yield from self._scanner.peek("{")):
            self._out.call_complete = yield from self._scanner.stream_json(sink)
            yield from self._scanner.read_until(*_MESSAGE_ENDS)
        else:  # code for a built-in tool
            self._out.call_complete = False
            yield from self._scanner.stream_until(sink, *_MESSAGE_ENDS)


def _one_call_per_message(messages: Sequence[Message]) -> Iterator[Message]:
    """The template takes one call a message, followed by its result, and ignores a later system message."""
    moved: set[int] = set()
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if not calls:
            if index not in moved:
                role = "user" if index and message["role"] == "system" else message["role"]
                yield {"role": role, "content": message["content"]}
            continue
        # Beside a call, the template has room for one text, which it renders as reasoning.
        thinking = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        end = next((at for at in range(index + 1, len(messages)) if messages[at]["role"] != "tool"), len(messages))
        results = {messages[at].get("tool_call_id"): at for at in range(index + 1, end)}
        for call in calls:
            yield {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]}
            thinking = ""
            result = results.pop(call.get("id"), None)
            if result is not None:
                moved.add(result)
                yield messages[result]

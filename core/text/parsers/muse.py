"""Muse's format. The output is a run of messages, each to the model itself, to the user or to a tool."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from tplocal.core.text.parsers.parts import PartWriter
from tplocal.core.text.parsers.reasoning import IN_HEADER, ReasoningFormat
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.xml import XmlFormat, invoke_tags

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import Rules

_START = "<|start|>"
_MESSAGE = "<|message|>"
_END = "<|eom|>"
_END_OF_TURN = "<|eot|>"
_HEADER_PARTS = (_START, "assistant", "to=", _MESSAGE)
_RECIPIENT = re.compile(r"[^\s<]*")


def _header(recipient: str) -> str:
    return f" to={recipient}{_MESSAGE}"


class MuseSelfChannel(ReasoningFormat):
    close = _END

    def skip_to_answer(self, prompt: str) -> str:
        return _header("user")

    def grammar(self, rules: "Rules", prompt_end: str) -> str:
        if not prompt_end.endswith(IN_HEADER):
            return ""
        return f"({rules.literal(_header('self'))} {rules.text_through(_END)} {rules.literal(IN_HEADER)})?"


class MuseFormat(XmlFormat):
    """` to=NAME<|message|><atem:function_calls><atem:invoke name="NAME">...`, with a message for each call."""

    stop_markers = (_END_OF_TURN,)
    reasoning = MuseSelfChannel()

    def __init__(self) -> None:
        super().__init__(invoke_tags("atem:function_calls", "atem:"))
        self.markers = (_START, _MESSAGE, _END)

    def matches(self, template: str) -> bool:
        return _MESSAGE in template and self.tags.block_open in template

    def visible_markers(self, has_token: Callable[[str], bool]) -> tuple[str, ...]:
        # Other models end their turns with some of the same tokens, and there they must stay hidden.
        return self.markers if all(map(has_token, self.markers)) else ()

    def parse(self, scanner: Scanner, out: PartWriter, prompt_end: str) -> Scan[None]:
        """Headers must be parsed whether or not tools were offered."""
        # A model may begin the next message with its bare header.
        bare_headers = [_header(recipient).lstrip() for recipient in ("user", *out.schemas)]
        recipient = (yield from _read_header(scanner)) if prompt_end.endswith(IN_HEADER) else "user"
        while recipient is not None:
            if recipient == "self":
                out.begin_reasoning()
                parse = partial(self.parse_thoughts, out=out)
                yield from scanner.parse_section(parse, _END, _END_OF_TURN, _START, *bare_headers)
            else:
                out.in_reasoning = False
                if out.has_text and recipient in ("user", "commentary"):
                    out.write_text("\n\n")
                yield from scanner.parse_section(partial(self.parse_answer, out=out), _END, _END_OF_TURN, _START)
            out.in_reasoning = None
            recipient = yield from _read_header(scanner)

    def turn_grammar(self, rules: "Rules", calls: Mapping[str, str], *, parallel: bool) -> str:
        message = rules.choice(
            f"{rules.literal(_header(name) + self.layout.open)} {self.block_grammar(rules, call, parallel=False)}"
            for name, call in calls.items()
        )
        return f"{message} ({rules.literal(_END + IN_HEADER)} {message})*" if parallel else message

    def answer_header_grammar(self, rules: "Rules", prompt_end: str) -> str:
        return rules.literal(_header("user")) if prompt_end.endswith(IN_HEADER) else ""


def _read_header(scanner: Scanner) -> Scan[str | None]:
    """The next message's recipient, or None at the end of the input. Without a header, the text is for the user."""
    yield from scanner.accept_all(_END, _END_OF_TURN, IN_HEADER, _START)
    recipient = "user"
    if (yield from scanner.accept_exact("to=")):
        recipient = yield from scanner.read_run(_RECIPIENT)
    has_body = yield from scanner.accept(_MESSAGE)
    in_header = scanner.at_eof and any(each.startswith(scanner.buffer) for each in _HEADER_PARTS)
    return None if in_header and not has_body else recipient

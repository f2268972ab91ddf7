"""The known formats, and the parser that splits a model's output into parts as it streams."""

from collections.abc import Callable, Sequence

from tplocal.core.text.chat_request import Tool
from tplocal.core.text.parsers.gemma import GemmaFormat
from tplocal.core.text.parsers.harmony import HarmonyFormat
from tplocal.core.text.parsers.hermes import HermesFormat, PromptedFormat, QwenXmlFormat
from tplocal.core.text.parsers.llama3 import Llama3Format
from tplocal.core.text.parsers.mistral import MistralArgsFormat, MistralFormat
from tplocal.core.text.parsers.parts import Part, PartWriter
from tplocal.core.text.parsers.scanner import Scanner
from tplocal.core.text.parsers.tool_format import ToolFormat

# The first that matches a template wins, so a format comes before any that it specialises. The last matches all.
TOOL_FORMATS: tuple[ToolFormat, ...] = (
    HarmonyFormat(),
    GemmaFormat(),
    MistralArgsFormat(),
    MistralFormat(),
    QwenXmlFormat(),
    HermesFormat(),
    Llama3Format(),
    PromptedFormat(),
)
# The scanner copies its buffer at each step, and a slow reader may bring a whole answer at once.
_FEED_CHARS = 1024


def detect_tool_format(template: str) -> ToolFormat:
    return next(each for each in TOOL_FORMATS if each.matches(template))


def visible_markers(has_token: Callable[[str], bool]) -> set[str]:
    """The special tokens that the detokenizer must keep, for any format's parser to see."""
    return {marker for each in TOOL_FORMATS for marker in each.visible_markers(has_token)}


class OutputParser:
    """The parts do not depend on where the text was cut. What turns out not to be a call stays text."""

    def __init__(self, prompt_end: str, tool_format: ToolFormat, tools: Sequence[Tool] = ()) -> None:
        self._reasoning = tool_format.reasoning.parser(prompt_end)
        self._scanner = Scanner()
        self._out = PartWriter(tools)
        self._parse = tool_format.parse(self._scanner, self._out, prompt_end)
        self.reasoning_end: str | None = tool_format.reasoning.close  # the text that closes the reasoning

    @property
    def in_reasoning(self) -> bool | None:
        """True inside the reasoning, False once the answer has begun, and None while that is undecided."""
        state = self._reasoning.in_reasoning
        return self._out.in_reasoning if state is None else state

    @property
    def num_calls(self) -> int:
        return self._out.num_calls

    @property
    def call_complete(self) -> bool:
        """Whether the latest call's arguments reached their end."""
        return self._out.call_complete

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        """Returns the parts that are now certain."""
        reasoning, answer = self._reasoning.push(text, last=last)
        self._out.write("reasoning", reasoning)
        for start in range(0, len(answer) or 1, _FEED_CHARS):
            end = start + _FEED_CHARS
            self._scanner.feed(answer[start:end], last=last and end >= len(answer))
            next(self._parse, None)  # runs until it needs more text
        return self._out.drain()

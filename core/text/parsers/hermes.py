"""Calls in JSON between tags: Hermes' and Nemotron's, and the format that we prompt other models to use."""

from tplocal.core.text.parsers.json_calls import parse_json_call, parse_json_calls
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tagged import Tags, parse_function
from tplocal.core.text.parsers.tool_format import JsonObjectFormat, Layout

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
QWEN_TAGS = Tags(OPEN, CLOSE, "<function=", "</function>", "<parameter=", "</parameter>", padding="\n")
_BARE_JSON = '{"name"'


class HermesFormat(JsonObjectFormat):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`. Qwen's XML is accepted too."""

    layout = Layout(OPEN, "\n", f"\n{CLOSE}\n{OPEN}\n", f"\n{CLOSE}")
    markers = (OPEN, CLOSE)
    bare_openers = (QWEN_TAGS.function_open, _BARE_JSON)
    closers = QWEN_TAGS.closers

    def matches(self, template: str) -> bool:
        return "tools" in template and OPEN in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        if (yield from scanner.peek(_BARE_JSON)):
            yield from _parse_bare_json(scanner, out)
            return
        opened = yield from scanner.accept_all(OPEN)
        if (yield from scanner.peek(QWEN_TAGS.function_open)):
            yield from parse_function(scanner, out, QWEN_TAGS, only_offered=not opened)
        else:
            yield from parse_json_calls(scanner, out, (CLOSE,))


def _parse_bare_json(scanner: Scanner, out: CallWriter) -> Scan[None]:
    """Without its opening tag, it is a call only if it has arguments, and no prose follows that it may illustrate."""
    start = scanner.mark()
    drafts = CallWriter(out.schemas)
    yield from parse_json_call(scanner, drafts, (CLOSE,), only_offered=True)
    if drafts.whole_calls and '"arguments"' in scanner.text_since(start):
        yield from scanner.skip_space()
        if (yield from scanner.peek(CLOSE, OPEN, _BARE_JSON)) or not (scanner.buffer or scanner.cut_off):
            out.write_call(drafts.whole_calls[0])


class PromptedFormat(HermesFormat):
    """For a template without tools, or with a format unknown here. The prompt then describes this one."""

    def matches(self, template: str) -> bool:
        return True


class NemotronFormat(JsonObjectFormat):
    """`<TOOLCALL>[{"name": ..., "arguments": ...}, ...]</TOOLCALL>`. Nemotron 3 and later write Qwen's XML."""

    markers = ("<TOOLCALL>", "</TOOLCALL>")
    layout = Layout("<TOOLCALL>", "[", ", ", "]</TOOLCALL>")
    closers = ("</TOOLCALL>",)

    def matches(self, template: str) -> bool:
        return "tools" in template and self.layout.open in template

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        yield from scanner.accept_all(self.layout.open)
        yield from parse_json_calls(scanner, out, self.closers)

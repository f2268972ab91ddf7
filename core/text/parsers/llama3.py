"""Llama 3's tool calls: bare JSON objects, separated by semicolons, at the start of the output."""

from tplocal.core.text.parsers.json_calls import parse_json_call
from tplocal.core.text.parsers.parts import CallWriter, PartWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tool_format import JsonObjectFormat, Layout


class Llama3Format(JsonObjectFormat):
    layout = Layout("")
    arguments_key = "parameters"

    @property
    def openers(self) -> tuple[str, ...]:
        return ()

    def matches(self, template: str) -> bool:
        return all(word in template for word in ("tools", "ipython", "parameters"))

    def parse_answer(self, scanner: Scanner, out: PartWriter) -> Scan[None]:
        while out.schemas:
            start = scanner.mark()
            if not (yield from self.parse_calls(scanner, out)):
                scanner.rewind(start)
                break
            yield from scanner.accept(";")
        yield from super().parse_answer(scanner, out)

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[bool]:
        # Without a marker, only an offered tool's name tells a call from an answer in JSON.
        return parse_json_call(scanner, out, only_offered=True)

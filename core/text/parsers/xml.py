"""Formats in which each argument is raw text in a tag of its own: Qwen's, Seed-OSS's, MiniMax-M2's and DeepSeek's."""

from typing import TYPE_CHECKING

from tplocal.core.text.grammar_tagged import TaggedGrammar
from tplocal.core.text.parsers import hermes
from tplocal.core.text.parsers.json_calls import parse_json_calls
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner
from tplocal.core.text.parsers.tagged import Tags, parse_function
from tplocal.core.text.parsers.tool_format import Layout, MarkedToolFormat

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import ToolRules

_DSML = "｜DSML｜"  # noqa: RUF001 (DeepSeek's token has wide bars)


class XmlFormat(MarkedToolFormat):
    def __init__(self, tags: Tags, *, block_per_call: bool = False) -> None:
        self.tags = tags
        self._quote = '"' if tags.function_open.endswith("name=") else ""
        between = f"\n{tags.block_close}\n{tags.block_open}\n" if block_per_call else "\n"
        self.layout = Layout(tags.block_open, "\n", between, f"\n{tags.block_close}")
        self.markers = (tags.block_open, tags.block_close)
        self.bare_openers = (tags.function_open,)
        self.closers = tags.closers

    def matches(self, template: str) -> bool:
        return all(word in template for word in ("tools", self.tags.block_open, self.tags.function_open))

    def parse_calls(self, scanner: Scanner, out: CallWriter) -> Scan[None]:
        tags = self.tags
        opened = yield from scanner.accept_all(tags.block_open)
        if (yield from scanner.peek(tags.function_open)):
            # A block that is still open vouches for its later calls, as for its first.
            yield from parse_function(scanner, out, tags, only_offered=not (opened or out.num_calls))
        else:
            yield from parse_json_calls(scanner, out, tags.closers)

    def call_head(self, name: str) -> str:
        return f"{self.tags.function_open}{self._quote}{name}{self._quote}>"

    def arguments_grammar(self, tool: "ToolRules") -> str:
        return TaggedGrammar(tool, self.tags, self.tags.parameter_open + self._quote, self.after_key).arguments()

    def after_key(self, is_string: bool) -> str:
        """What stands between a key and its value."""
        return f"{self._quote}>{self.tags.padding}"


class QwenXmlFormat(XmlFormat):
    """`<tool_call><function=NAME><parameter=KEY>...`, from Qwen3-Coder on. Nemotron 3 and Step write it too."""

    def __init__(self) -> None:
        super().__init__(hermes.QWEN_TAGS, block_per_call=True)


class SeedFormat(XmlFormat):
    """Qwen's XML in other tags, and without line breaks around a value."""

    def __init__(self) -> None:
        block = ("<seed:tool_call>", "</seed:tool_call>")
        tags = Tags(*block, "<function=", "</function>", "<parameter=", "</parameter>")
        super().__init__(tags, block_per_call=True)


def invoke_tags(block: str, prefix: str = "") -> Tags:
    """`<BLOCK><invoke name="NAME"><parameter name="KEY">...`, where each inner tag's name has a prefix."""
    function = (f"<{prefix}invoke name=", f"</{prefix}invoke>")
    parameter = (f"<{prefix}parameter name=", f"</{prefix}parameter>")
    return Tags(f"<{block}>", f"</{block}>", *function, *parameter)


class MiniMaxFormat(XmlFormat):
    def __init__(self) -> None:
        super().__init__(invoke_tags("minimax:tool_call"))


class DsmlFormat(XmlFormat):
    """DeepSeek's, from V3.2 on. An attribute says whether a value is a string, and each release renames the tags."""

    def __init__(self, block: str, gap: str = "") -> None:
        super().__init__(invoke_tags(_DSML + gap + block, _DSML + gap))
        self.markers = (_DSML,)
        self._block = gap + block

    def matches(self, template: str) -> bool:
        # Templates join a tag from the token and its name.
        return _DSML in template and any(f"{before}{self._block}>" in template for before in (_DSML, "'", '"'))

    def after_key(self, is_string: bool) -> str:
        return f'" string="{str(is_string).lower()}">'

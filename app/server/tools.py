"""The tools of a request. A model knows only functions, so every kind of tool is offered to it as one."""

from collections.abc import AsyncIterable, AsyncIterator, Container, Iterable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from tplocal.app.server.bodies import Json, decode_json
from tplocal.app.server.content import json_text, text_of
from tplocal.core.errors import InputError
from tplocal.core.text.parsers.parts import Part

ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}$")]


class Function(Struct, kw_only=True):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        described: Json = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return described | ({"strict": True} if self.strict else {})


def tool_call(call_id: str, name: str, arguments: object) -> Json:
    """A past call. `arguments` may be broken JSON, since our own cut-off calls come back in the history."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def block_call(block: Json) -> Json:
    """A past call, from Anthropic's `tool_use` block."""
    return tool_call(text_of(block.get("id")), text_of(block.get("name")), block.get("input") or {})


def object_schema(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


class _InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None
    grammar: "_InputFormat | None" = None  # where chat completions have the other two


class CustomTool(Struct, kw_only=True):
    """OpenAI's tool that takes free text. Its grammar is shown to the model, and is not enforced."""

    name: ToolName
    description: str | None = None
    format: _InputFormat | None = None

    def for_template(self) -> Json:
        about = "The tool's whole input, as raw text."
        grammar = self.format and (self.format.grammar or self.format)
        if grammar and grammar.definition:
            about += f" It must follow this {grammar.syntax or 'lark'} grammar:\n{grammar.definition}"
        parameters = object_schema({"input": {"type": "string", "description": about}})
        return Function(name=self.name, description=self.description, parameters=parameters).for_template()


def decoded_arguments(arguments: str) -> Json | None:
    """None if the call was cut off, or is not an object for another reason."""
    try:
        value = decode_json(arguments.encode())
    except InputError:
        return None
    return value if isinstance(value, dict) else None


def custom_input(arguments: str) -> str:
    """A call that was cut off stays broken JSON. Its start alone could be a valid patch or script, and be run."""
    decoded = decoded_arguments(arguments) or {}
    texts = [value for value in decoded.values() if isinstance(value, str)]
    text = decoded.get("input", texts[0] if len(texts) == 1 else None)
    return text if isinstance(text, str) else arguments


class WholeCall(NamedTuple):
    name: str
    arguments: str


async def with_whole_calls(
    parts: AsyncIterable[Part], names: Container[str] | None = None
) -> AsyncIterator[Part | WholeCall]:
    """Holds back each call, or each to one of `names`, until it ends: the client gets its arguments in another form."""
    name = None
    pieces: list[str] = []
    async for part in parts:
        if name is not None and part.kind == "arguments":
            pieces.append(part.text)
            continue
        if name is not None:
            yield WholeCall(name, "".join(pieces))
        name = part.text if part.kind == "call" and (names is None or part.text in names) else None
        pieces = []
        if name is None:
            yield part
    if name is not None:
        yield WholeCall(name, "".join(pieces))


class Toolset:
    """Templates write the tools first, so one more there would lose the whole cached prefix.

    A tool that is loaded in mid-conversation is therefore described in place, and marked `deferred`: the parser knows
    it, and the template does not get it.
    """

    def __init__(self) -> None:
        self._functions: dict[str, Json] = {}
        self._left_out: set[str] = set()

    def offer(self, function: Json) -> None:
        self._functions.setdefault(function["name"], function)

    def load(self, functions: Iterable[Json]) -> str:
        """Returns the text that tells the model of them."""
        lines = []
        for function in functions:
            self.offer(function | {"deferred": True})
            lines.append(f"You can now call this tool: {json_text(function)}")
        return "\n".join(lines)

    def leave_out(self, name: str) -> None:
        """For a tool that the vendor's own server would run."""
        self._left_out.add(name)

    def choose(self, mode: str, names: Sequence[str] = ()) -> tuple[list[Json], list[str]]:
        """The tools to offer, and those of which one must be called. `mode` is none, auto or required."""
        tools = list(self._functions.values())
        if all(tool.get("deferred") for tool in tools):  # without any, a template does not say how to write a call
            tools = [{key: value for key, value in tool.items() if key != "deferred"} for tool in tools]
        wanted = [name for name in names if name in self._functions or name not in self._left_out]
        if mode == "required" and not (tools or self._left_out):
            raise InputError("tool_choice asks for a call, but there are no tools.")
        if mode == "required":
            return tools, wanted if names else list(self._functions)
        allowed = set(names)
        return [tool for tool in tools if mode == "auto" and (not allowed or tool["name"] in allowed)], []

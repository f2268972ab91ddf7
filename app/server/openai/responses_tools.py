"""The Responses API's kinds of tool: each as a function for the model, and its calls as the client's own items."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from tplocal.app.server.bodies import Json, convert
from tplocal.app.server.http import new_id
from tplocal.app.server.tools import (
    CustomTool,
    Function,
    ToolName,
    Toolset,
    custom_input,
    decoded_arguments,
    object_schema,
)

_DEFAULT_NAMESPACE = "functions"  # its tools go by their bare names
_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_TIMEOUT = {"timeout_ms": {"type": "integer"}}


class _Exec(Struct, omit_defaults=True):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None


class _Commands(Struct, omit_defaults=True):
    commands: list[str]
    timeout_ms: int | None = None


class _Operation(Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class _BuiltIn(NamedTuple):
    """A tool that the client runs, and whose arguments OpenAI's models know from training."""

    description: str
    parameters: Json
    arguments: type[Struct]
    field: str  # of the item, which holds the arguments


_BUILT_INS = {
    "local_shell": _BuiltIn(
        'Runs a program and returns its output. For a shell command, give ["bash", "-lc", COMMAND].',
        object_schema({"command": _STRINGS}, {"working_directory": _STRING} | _TIMEOUT),
        _Exec,
        "action",
    ),
    "shell": _BuiltIn(
        "Runs shell commands in turn, and returns the output of each.",
        object_schema({"commands": _STRINGS}, _TIMEOUT),
        _Commands,
        "action",
    ),
    "apply_patch": _BuiltIn(
        "Creates, updates or deletes one file. To create it, diff has each of its lines after a +. To update it, diff "
        "has hunks: a line with @@, then lines that start with a space (context), - (removed) or + (added).",
        object_schema(
            {"type": _STRING | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING},
            {"diff": _STRING},
        ),
        _Operation,
        "operation",
    ),
}


class _Namespace(Struct):
    name: ToolName
    tools: list[Json]


class _ClientTool(NamedTuple):
    kind: str
    name: str
    namespace: str | None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def past_arguments(item: Json) -> Any:
    """A call's arguments as the model wrote them."""
    kind = item["type"].removesuffix("_call")
    if kind == "custom_tool":
        return {"input": item.get("input") or ""}
    if kind not in _BUILT_INS:
        return item.get("arguments") or item.get("action") or {}
    built_in = _BUILT_INS[kind]
    arguments = item.get(built_in.field)
    if not isinstance(arguments, dict):
        return {}
    # In the schema's order, which is the model's: clients send the keys back in their own.
    return {key: arguments[key] for key in built_in.parameters["properties"] if arguments.get(key)}


def _is_client_search(tool: Json) -> bool:
    return tool.get("type") == "tool_search" and tool.get("execution") == "client"


def _function(tool: Json, kind: str) -> Json | None:
    """None for a tool that OpenAI's own server would run."""
    if kind == "function":
        return convert(tool, Function, "tool").for_template()
    if kind == "custom":
        return convert(tool, CustomTool, "tool").for_template()
    if _is_client_search(tool):
        return convert(tool | {"name": kind}, Function, "tool").for_template()
    environment = tool.get("environment")
    hosted = isinstance(environment, dict) and environment.get("type") != "local"
    if kind in _BUILT_INS and not hosted:
        built_in = _BUILT_INS[kind]
        return Function(name=kind, description=built_in.description, parameters=built_in.parameters).for_template()
    return None


class ResponsesTools:
    def __init__(self) -> None:
        self.toolset = Toolset()
        self._client_tools: dict[str, _ClientTool] = {}  # by the name that the model sees

    def offer(self, tools: list[Json]) -> None:
        """A deferred tool waits to be found, unless the search would be the server's."""
        searchable = any(map(_is_client_search, tools))
        for function in self._functions(tools, None, skip_deferred=searchable):
            self.toolset.offer(function)

    def load(self, tools: list[Json]) -> str:
        return self.toolset.load(self._functions(tools, None, skip_deferred=False))

    def _functions(self, tools: Iterable[Json], namespace: str | None, *, skip_deferred: bool) -> Iterator[Json]:
        for tool in tools:
            kind = str(tool.get("type", "function"))
            if skip_deferred and tool.get("defer_loading"):
                continue
            if kind == "namespace":
                space = convert(tool, _Namespace, "tool")
                yield from self._functions(space.tools, space.name, skip_deferred=skip_deferred)
            elif function := _function(tool, kind):
                name = function_name(function["name"], namespace)
                self._client_tools.setdefault(name, _ClientTool(kind, function["name"], namespace))
                yield function | {"name": name}
            else:
                self.toolset.leave_out(kind)

    def non_functions(self) -> set[str]:
        return {name for name, tool in self._client_tools.items() if tool.kind != "function"}

    def _identity(self, name: str) -> Json:
        tool = self._client_tools.get(name, _ClientTool("function", name, None))
        return {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})

    def function_call(self, name: str) -> Json:
        ids = {"id": new_id("fc_"), "call_id": new_id("call_")}
        return ids | {"type": "function_call", "arguments": ""} | self._identity(name)

    def call_item(self, name: str, arguments: str) -> Json:
        """Arguments that do not fit a built-in tool's item give a function call, which clients answer with an error."""
        kind = self._client_tools[name].kind
        call_id: Json = {"call_id": new_id("call_")}
        if kind == "custom":
            item = {"id": new_id("ctc_"), "type": "custom_tool_call", "input": custom_input(arguments)}
            return item | call_id | self._identity(name)
        decoded = decoded_arguments(arguments) or {}
        if kind == "tool_search":
            return call_id | {
                "id": new_id("ts_"),
                "type": "tool_search_call",
                "execution": "client",
                "arguments": decoded,
            }
        built_in = _BUILT_INS[kind]
        try:
            checked = msgspec.to_builtins(msgspec.convert(decoded, built_in.arguments))
        except msgspec.ValidationError:
            return self.function_call(name)
        if kind == "local_shell":
            checked |= {"type": "exec", "env": {}}
        if kind == "apply_patch" and checked["type"] != "delete_file":
            checked.setdefault("diff", "")
        return call_id | {"id": new_id("tc_"), "type": f"{kind}_call", built_in.field: checked}

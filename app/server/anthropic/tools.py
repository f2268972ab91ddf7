"""The Messages API's kinds of tool. Those that the client runs are offered as functions, and the rest are left out."""

from typing import Any

from tplocal.app.server.bodies import Json, convert
from tplocal.app.server.content import text_of
from tplocal.app.server.tools import Function, Toolset, object_schema

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_EDIT_PARAMETERS = {
    "view_range": {"type": "array", "items": _INTEGER},
    "file_text": _STRING,
    "old_str": _STRING,
    "new_str": _STRING,
    "insert_line": _INTEGER,
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDIT_HELP = (
    "view shows a folder or a file, or the first to the last line of view_range. create writes file_text. "
    "str_replace replaces old_str, which must occur exactly once, with new_str. insert puts {} after insert_line."
)
# Anthropic's models know these from training, so a request has only their types. The key is a type or its stem.
_BUILT_INS: dict[str, tuple[str, Json]] = {
    "bash": (
        "Runs a command in a shell that keeps its state, and returns the output. restart starts a new shell.",
        object_schema({}, {"command": _STRING, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        "Reads and edits files. " + _EDIT_HELP.format("insert_text"),
        object_schema(
            {"command": _STRING | {"enum": _EDIT_COMMANDS}, "path": _STRING},
            _EDIT_PARAMETERS | {"insert_text": _STRING},
        ),
    ),
    **dict.fromkeys(
        ("text_editor_20241022", "text_editor_20250124", "text_editor_20250429"),
        (
            "Reads and edits files. " + _EDIT_HELP.format("new_str"),
            object_schema({"command": _STRING | {"enum": _EDIT_COMMANDS}, "path": _STRING}, _EDIT_PARAMETERS),
        ),
    ),
    "memory": (
        "Keeps notes between conversations, in files under /memories. "
        + _EDIT_HELP.format("insert_text")
        + " delete removes path. rename moves old_path to new_path.",
        object_schema(
            {"command": _STRING | {"enum": [*_EDIT_COMMANDS, "delete", "rename"]}},
            _EDIT_PARAMETERS | dict.fromkeys(("path", "insert_text", "old_path", "new_path"), _STRING),
        ),
    ),
}


def _function(tool: Json) -> Json | None:
    kind = str(tool.get("type") or "custom")
    if kind == "custom":
        return convert(tool | {"parameters": tool.get("input_schema")}, Function, "tool").for_template()
    built_in = _BUILT_INS.get(kind) or _BUILT_INS.get(kind.rpartition("_")[0])
    if built_in is None:
        return None
    description, parameters = built_in
    return convert(tool | {"description": description, "parameters": parameters}, Function, "tool").for_template()


class MessagesTools:
    def __init__(self, tools: list[Json], forced: str) -> None:
        """A deferred tool waits to be found, unless the search would be the server's or the tool is `forced`."""
        self.toolset = Toolset()
        self._deferred: dict[str, Json] = {}
        hosted_search = any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for tool in tools:
            function = _function(tool)
            if function is None:
                self.toolset.leave_out(text_of(tool.get("name")))
            elif tool.get("defer_loading") and not hosted_search and function["name"] != forced:
                self._deferred[function["name"]] = function
            else:
                self.toolset.offer(function)

    def read(self, block: Any) -> Any:
        """A block that adds or removes a tool as text, and any other as it is."""
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in ("tool_reference", "tool_addition", "tool_removal"):
            return block
        tool = convert(block.get("tool") or block, Json, kind)
        name = text_of(tool.get("tool_name") or tool.get("name") or tool.get("server_name"))
        if kind == "tool_removal":
            return f"You can no longer call the tool {name}."
        if definition := tool.get("definition"):
            function = _function(convert(definition, Json, kind))
            return self.toolset.load([function] if function else [])
        if name in self._deferred:
            return self.toolset.load([self._deferred[name]])
        return f"You can now call the tool {name}."

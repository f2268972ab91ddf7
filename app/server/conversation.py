"""The pieces of a conversation that the dialects have in common, in the form that chat templates take."""

from contextlib import suppress
from typing import Any

from tplocal.app.server.bodies import Json, decode_json
from tplocal.core.errors import InputError


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    if isinstance(arguments, str):
        # A model's own broken JSON comes back in the history, and must not end the conversation.
        with suppress(InputError):
            arguments = decode_json(arguments.encode() or b"{}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def normalize_messages(messages: list[Json]) -> list[Json]:
    """Templates take one system message, and some want a result to name its function."""
    num_system = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    system = "\n\n".join(message["content"] for message in messages[:num_system])
    names = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
    for message in messages:
        if name := names.get(message.get("tool_call_id")):
            message.setdefault("name", name)
    return [{"role": "system", "content": system}, *messages[num_system:]] if num_system else messages


def effort_variables(effort: str | None) -> Json:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}

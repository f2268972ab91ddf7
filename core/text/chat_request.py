"""A request for one chat turn, whichever front end it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tplocal.core.errors import InputError

Message = Mapping[str, Any]  # as chat templates take it: `content` is text, and a call's `arguments` are decoded
Tool = Mapping[str, Any]  # has `name`, and perhaps `description`, `parameters` and `strict`


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    required_tools: Sequence[str] = ()  # the answer must call one of these
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None  # the answer must be JSON of this shape
    regex: str | None = None  # the answer must match this
    grammar: str | None = None  # the answer must follow this grammar, in Lark or GBNF
    reasoning_effort: str | None = None  # as the client names it, from "none" to "max"
    thinking_budget: int | None = None  # the reasoning is closed after so many tokens
    answer_prefix: str = ""  # the answer continues this text (Anthropic's "prefill")
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def constrained(self) -> bool:
        """Whether the answer is sampled under a grammar."""
        return bool(self.required_tools) or self.json_schema is not None

    def __post_init__(self) -> None:
        if not self.messages:
            raise InputError("A conversation needs at least one message.")
        for message in self.messages:
            texts = (message.get(key) if isinstance(message, Mapping) else None for key in ("role", "content"))
            if not all(isinstance(text, str) for text in texts):
                raise InputError("Every message needs a role and a content, both of them text.")
        names = {tool["name"] for tool in self.tools}
        if len(names) < len(self.tools):
            raise InputError("Two tools have the same name.")
        if unknown := next((name for name in self.required_tools if name not in names), None):
            raise InputError(f"tool_choice names {unknown!r}, which is not among the tools.")
        if reserved := {"messages", "tools"} & self.template_variables.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}.")
        if self.answer_prefix and self.constrained:
            raise InputError("An answer that is already begun cannot be forced into a tool call or a format.")

"""What a launch's settings supply to requests that leave it open."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tplocal.core.text.chat_request import ChatRequest

_SWITCHES = ("enable_thinking", "thinking")  # template variables that turn reasoning on or off


@dataclass(frozen=True)
class RequestDefaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # they lie between the request's and the checkpoint's
    reasoning_effort: str | None = None

    def with_effort(self, request: ChatRequest) -> ChatRequest:
        """A request that only asks for reasoning, by a switch or a budget, still leaves open how hard."""
        variables = request.template_variables
        if self.reasoning_effort is None or request.reasoning_effort is not None or "reasoning_effort" in variables:
            return request
        asked = [variables.get(name) for name in (*_SWITCHES, "thinking_budget")] + [request.thinking_budget]
        wants_reasoning = next((bool(value) for value in asked if value is not None), None)
        if wants_reasoning is False or (wants_reasoning and self.reasoning_effort == "none"):
            return request
        return replace(request, reasoning_effort=self.reasoning_effort)

"""What a launch's settings supply to requests that leave it open."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tplocal.core.text.chat_request import ChatRequest

# The template variables by which a request chooses its reasoning without naming an effort.
_REASONING_VARIABLES = frozenset({"enable_thinking", "thinking", "reasoning_effort", "thinking_budget"})


@dataclass(frozen=True)
class RequestDefaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # they lie between the request's and the checkpoint's
    reasoning_effort: str | None = None

    def with_effort(self, request: ChatRequest) -> ChatRequest:
        chosen = request.reasoning_effort is not None or _REASONING_VARIABLES & request.template_variables.keys()
        # A budget asks for reasoning, and leaves open only how hard.
        contradicted = self.reasoning_effort == "none" and request.thinking_budget
        if self.reasoning_effort is None or chosen or contradicted:
            return request
        return replace(request, reasoning_effort=self.reasoning_effort)

"""What a chat template takes. It takes a shape if it neither raises on it nor loses any of its text."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tplocal.core.text.history.messages import Turn, as_text

_SHORT_ID_LENGTH = 9


@dataclass(frozen=True)
class Spelling:
    """How a template wants each message written. None of this changes the messages' order."""

    content_parts: bool = False  # a list of typed parts, and not a string
    string_arguments: bool = False
    short_ids: bool = False  # nine letters and digits
    reasoning: Literal["reasoning_content", "reasoning", "part"] = "reasoning_content"

    def spell(self, turns: Sequence[Turn]) -> list[Turn]:
        return [self._spell(turn) for turn in turns]

    def _spell(self, turn: Turn) -> Turn:
        message = dict(turn)
        parts = [{"type": "text", "text": turn["content"]}]
        if self.content_parts:
            message["content"] = parts
        if reasoning := turn.get("reasoning_content"):
            if self.reasoning == "part":
                del message["reasoning_content"]
                message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
            else:
                message = {"thinking": reasoning, **message, self.reasoning: reasoning}  # transformers adds `thinking`
        if "tool_calls" in turn:
            message["tool_calls"] = [self._spell_call(call) for call in turn["tool_calls"]]
        if "tool_call_id" in turn:
            message["tool_call_id"] = self._spell_id(str(turn["tool_call_id"]))
        return message

    def _spell_call(self, call: Turn) -> Turn:
        function = call["function"]
        if self.string_arguments:
            function = function | {"arguments": as_text(function["arguments"])}
        return call | {"id": self._spell_id(call["id"]), "function": function}

    def _spell_id(self, call_id: str) -> str:
        if not self.short_ids or (len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]


@dataclass(frozen=True)
class Traits:
    """The defaults ask for the least: user and assistant turns that alternate, and hold only text."""

    system: bool = False  # as the first message
    system_before_result: bool = False  # which it also keeps when the last message is a result
    system_after: frozenset[str] = frozenset()  # roles that a later system message may follow, and stay in its place
    late_system_drops_default: bool = False  # it writes its own system message only if it gets none anywhere
    repeats: frozenset[str] = frozenset()  # user, assistant: twice in a row
    empty: frozenset[str] = frozenset()  # roles whose content may be empty
    only_reasoning: bool = False  # an assistant message with nothing else
    assistant_first: bool = False
    assistant_after_system: bool = False
    system_alone: bool = False
    assistant_last: bool = False
    no_user: bool = False
    other_roles: bool = False  # beyond the usual four, where the template knows them

    tools: bool = False  # it describes them to the model
    calls: bool = False
    results: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    past_text_with_calls: bool = False  # which it still keeps once the turn has its answer
    text_and_reasoning_with_calls: bool = False
    text_before_calls: bool = False  # in an assistant message of its own
    user_after_result: bool = False
    unanswered_calls: bool = False
    calls_last: bool = False  # in the last message, without their results
    orphans_after: frozenset[str] = frozenset()  # roles that a result without a call may follow

"""A chat's answer for the Python API, parsed as the HTTP API parses it."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from tplocal.app.server.tools import decoded_arguments
from tplocal.core.client.chat import ChatStream
from tplocal.core.text.parsers.parts import Part, merge_parts


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class Reply:
    """Iterating gives `(kind, text)` pairs, and leaving the loop cancels. The properties hold what has been read."""

    def __init__(self, stream: ChatStream) -> None:
        self.generation = stream.generation
        self._stream = stream
        self._parts: list[Part] = []
        self._id = uuid.uuid4().hex[:16]
        self._begun = False

    def __iter__(self) -> Iterator[Part]:
        if self._begin():
            try:
                for part in self._stream:
                    self._parts.append(part)
                    yield part
            finally:
                self._end()

    async def __aiter__(self) -> AsyncIterator[Part]:
        if self._begin():
            try:
                async for part in self._stream:
                    self._parts.append(part)
                    yield part
            finally:
                self._end()

    def _begin(self) -> bool:
        """A second loop would feed the parser the same text again."""
        first = not self._begun
        self._begun = True
        return first

    def _end(self) -> None:
        self.generation.cancel()
        self._parts += self._stream.flush()

    def wait(self) -> Self:
        for _ in self:
            pass
        return self

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self._parts if part.kind == "reasoning")

    @property
    def content(self) -> str:
        return "".join(part.text for part in self._parts if part.kind == "text")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Only whole ones. A call that was cut off is not safe to run."""
        parts = merge_parts([part for part in self._parts if part.kind in ("call", "arguments")])
        calls: list[ToolCall] = []
        for name, text in pairwise(parts):
            if text.kind == "arguments" and (arguments := decoded_arguments(text.text)) is not None:
                calls.append(ToolCall(f"call_{self._id}{len(calls)}", name.text, arguments))
        return calls

    @property
    def finish_reason(self) -> str | None:
        reason = self.generation.finish_reason
        parsed = self._stream.finish_reason
        return parsed if reason and parsed == "tool_calls" else reason

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to append to the conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: each for key, each in extras.items() if each}

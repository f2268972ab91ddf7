"""The parsed form of a model's output: reasoning, text and tool calls."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

PartKind = Literal["reasoning", "text", "call", "arguments"]


class Part(NamedTuple):
    """A `call` holds the function's name. The `arguments` parts after it concatenate to that call's JSON."""

    kind: PartKind
    text: str


def merge_parts(parts: Sequence[Part]) -> list[Part]:
    """Concatenate neighbours of one kind. Two calls in a row stay two."""
    merged: list[Part] = []
    for kind, run in groupby(parts, lambda part: part.kind):
        if kind == "call":
            merged += run
        else:
            merged.append(Part(kind, "".join(part.text for part in run)))
    return merged


class PartWriter:
    """Where a format puts what it has parsed. It holds all the state of one output, so formats have none."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self.schemas = {tool["name"]: tool.get("parameters") for tool in tools}
        self.num_calls = 0
        self.call_complete = True  # whether the latest call's arguments reached their end
        self.in_reasoning: bool | None = None  # set by a format whose own parser finds the reasoning
        self._parts: list[Part] = []
        self._held_space: list[str] = []
        self._after_call = False

    def write(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def write_text(self, text: str) -> None:
        """White space that borders on a call is dropped, so trailing space is held until more text follows."""
        if self._after_call:
            text = text.lstrip()
        words = text.rstrip()
        if words:
            self.flush_space()
            self.write("text", words)
            self._after_call = False
        self._held_space.append(text[len(words) :])

    def flush_space(self) -> None:
        self.write("text", "".join(self._held_space))
        self._held_space.clear()

    def begin_call(self, name: str) -> None:
        self.write("call", name)
        self.num_calls += 1
        self._held_space.clear()
        self._after_call = True

    def write_arguments(self, text: str) -> None:
        self.write("arguments", text)

    def drain(self) -> list[Part]:
        parts = merge_parts(self._parts)
        self._parts = []
        return parts

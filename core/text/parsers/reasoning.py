"""Reasoning formats: how a model sets its chain of thought apart from its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from tplocal.core.text.parsers.scanner import partial_match_len

# Spells a marker in a Lark grammar: by its id if it is a special token, and otherwise as a string.
Terminal = Callable[[str], str]


class ReasoningParser(Protocol):
    @property
    def in_reasoning(self) -> bool | None:
        """None while that is undecided."""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Returns the reasoning that is now certain, and the text that goes on to the tool format."""


class ReasoningFormat(ABC):
    markers: tuple[str, ...] = ()  # special tokens that must survive detokenization
    close: str  # the marker that ends the reasoning

    @abstractmethod
    def parser(self, prompt_end: str) -> ReasoningParser: ...

    @abstractmethod
    def skip_to_answer(self, prompt: str) -> str:
        """What to append to a prompt so that the text after it is the answer, and not reasoning."""

    @abstractmethod
    def grammar(self, template: str, prompt_end: str, terminal: Terminal) -> str:
        """Lark for what may precede a constrained answer. The rule `thought` is free text up to and with `close`."""


class TaggedReasoning(ReasoningFormat):
    """Reasoning between two tags at the start of the output. Some templates write the opening tag themselves."""

    open_token: str
    label = ""  # ordinary text that follows the opening token

    @property
    def open(self) -> str:
        return self.open_token + self.label

    def _is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def parser(self, prompt_end: str) -> ReasoningParser:
        return _TagParser(self.open, self.close, opened=self._is_open(prompt_end))

    def skip_to_answer(self, prompt: str) -> str:
        return f"\n{self.close}\n\n" if self._is_open(prompt) else ""

    def grammar(self, template: str, prompt_end: str, terminal: Terminal) -> str:
        thought = r"thought /\n{1,2}/?"
        if self._is_open(prompt_end):
            return thought
        # A model that does not reason, or a template that has turned reasoning off.
        if self.close not in template or prompt_end.rstrip().endswith(self.close):
            return ""
        label = f'"{self.label}"' if self.label else ""
        return f"({terminal(self.open_token)} {label} {thought})?"


class ThinkTags(TaggedReasoning):
    """DeepSeek-R1, Qwen and most others."""

    open_token = "<think>"
    close = "</think>"
    markers = (open_token, close)


class GemmaThoughtChannel(TaggedReasoning):
    open_token = "<|channel>"
    label = "thought"
    close = "<channel|>"
    markers = (open_token, close)


class _TagParser:
    """The white space around the reasoning belongs to neither side."""

    def __init__(self, open_tag: str, close_tag: str, *, opened: bool) -> None:
        self._open_tag = open_tag
        self._close_tag = close_tag
        self._undecided = not opened
        self._in_reasoning = opened
        self._after_tag = opened
        self._held = ""
        self._held_space: list[str] = []  # follows `_held`

    @property
    def in_reasoning(self) -> bool | None:
        return None if self._undecided else self._in_reasoning

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        # More white space decides nothing, and a model that is stuck may write it until the token limit.
        if self._held.isspace() and text.isspace() and not last:
            self._held_space.append(text)
            return "", ""
        text = "".join([self._held, *self._held_space, text])
        self._held = ""
        self._held_space.clear()
        if self._undecided:
            start = text.lstrip()
            if start.startswith(self._open_tag):
                text = start.removeprefix(self._open_tag)
                self._in_reasoning = self._after_tag = True
            elif self._open_tag.startswith(start) and not last:
                self._held = text
                return "", ""
            self._undecided = False
        text = self._strip_after_tag(text)
        if not self._in_reasoning:
            return "", text
        thought, closed, answer = text.partition(self._close_tag)
        if closed:
            self._in_reasoning = False
            self._after_tag = True
            return thought.rstrip(), self._strip_after_tag(answer)
        uncertain = 0 if last else partial_match_len(thought, self._close_tag)
        reasoning = thought[: len(thought) - uncertain].rstrip()
        self._held = thought[len(reasoning) :]
        return reasoning, ""

    def _strip_after_tag(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text

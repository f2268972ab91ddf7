"""Reasoning formats: how a model sets its chain of thought apart from its answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tplocal.core.text.grammar_rules import Rules

IN_HEADER = "<|start|>assistant"  # a prompt that ends so leaves the first message's header to the model


class ReasoningFormat(ABC):
    close: str  # the marker that ends the reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that must survive detokenization."""
        return ()

    @abstractmethod
    def skip_to_answer(self, prompt: str) -> str:
        """What to append to a prompt so that the text after it is the answer, and not reasoning."""

    @abstractmethod
    def grammar(self, rules: "Rules", prompt_end: str) -> str:
        """Lark for what may precede a constrained answer."""


@dataclass(frozen=True)
class TaggedReasoning(ReasoningFormat):
    """Reasoning between two tags at the start of the output. Some templates write the opening tag themselves."""

    open_token: str
    close: str
    label: str = ""  # ordinary text that follows the opening token

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open_token, self.close

    @property
    def open(self) -> str:
        return self.open_token + self.label

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def skip_to_answer(self, prompt: str) -> str:
        return f"\n{self.close}\n\n" if self.is_open(prompt) else ""

    def grammar(self, rules: "Rules", prompt_end: str) -> str:
        thought = rf"{rules.text_through(self.close)} /\n{{1,2}}/?"
        if self.is_open(prompt_end):
            return thought
        # A model that does not reason, or a template that has turned reasoning off.
        if self.close not in rules.template or prompt_end.rstrip().endswith(self.close):
            return ""
        # GLM-4.5 breaks the line first.
        opening = f"\n{self.open}" if prompt_end.endswith("<|assistant|>") else self.open
        return f"({rules.layout(opening)} {thought})?"


THINK = TaggedReasoning("<think>", "</think>")  # DeepSeek-R1, Qwen and most others
GEMMA_THOUGHT = TaggedReasoning("<|channel>", "<channel|>", label="thought")
# A template that names one of these uses it, whatever its calls look like.
NAMED_REASONING = (
    TaggedReasoning("<seed:think>", "</seed:think>"),
    TaggedReasoning("<mm:think>", "</mm:think>"),
    TaggedReasoning("[THINK]", "[/THINK]"),
)

"""Tell a model's reasoning from its answer, as the text arrives."""

from tplocal.core.text.streaming import held_back

OPEN, CLOSE = "<think>", "</think>"


def opens_reasoning(prompt: str) -> bool:
    """Some templates write the opening tag themselves."""
    return prompt.rstrip().endswith(OPEN)


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply. The white space around it belongs to neither part."""

    def __init__(self, prompt_end: str) -> None:
        self._inside: bool | None = True if opens_reasoning(prompt_end) else None  # None until it is known
        self._at_edge = bool(self._inside)
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._inside is None:
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._inside, self._at_edge = start.removeprefix(OPEN), True, True
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._inside = False
        if self._inside:
            thought, closed, text = self._trimmed(text).partition(CLOSE)
            if closed:
                reasoning, self._inside, self._at_edge = thought.rstrip(), False, True
            else:
                reasoning = thought[: len(thought) - (0 if last else held_back(thought, CLOSE))].rstrip()
                self._held = thought[len(reasoning) :]
                return reasoning, ""
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._at_edge:
            text = text.lstrip()
            self._at_edge = not text
        return text

"""Tell a model's reasoning from its answer, as the text arrives."""

_OPEN, _CLOSE = "<think>", "</think>"


def held_back(text: str, marker: str) -> int:
    """How many characters at the end of the text could be the start of the marker."""
    return next((size for size in range(min(len(text), len(marker) - 1), 0, -1) if text.endswith(marker[:size])), 0)


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply. The white space around it belongs to neither part."""

    def __init__(self, prompt_end: str) -> None:
        # Some templates write the opening tag themselves.
        self._inside: bool | None = True if prompt_end.rstrip().endswith(_OPEN) else None  # None until it is known
        self._at_edge = bool(self._inside)
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._inside is None:
            start = text.lstrip()
            if start.startswith(_OPEN):
                text, self._inside, self._at_edge = start.removeprefix(_OPEN), True, True
            elif _OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._inside = False
        if self._inside:
            thought, closed, text = self._trimmed(text).partition(_CLOSE)
            if closed:
                reasoning, self._inside, self._at_edge = thought.rstrip(), False, True
            else:
                reasoning = thought[: len(thought) - (0 if last else held_back(thought, _CLOSE))].rstrip()
                self._held = thought[len(reasoning) :]
                return reasoning, ""
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._at_edge:
            text = text.lstrip()
            self._at_edge = not text
        return text

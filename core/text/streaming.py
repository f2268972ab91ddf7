"""Turn tokens into text as they come, never showing half a character or part of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
# A run of invalid bytes never finishes. Past this many tokens it is shown as it is.
_LONGEST_WAIT = 64


class TextStream:
    """A token's text depends on its neighbours, so each is decoded together with those before it."""

    def __init__(self, decode: Callable[[Sequence[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = list(preceding)
        self._settled = len(preceding)
        self._shown = len(decode(preceding).rstrip(_UNFINISHED))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if len(self._window) - self._settled < _LONGEST_WAIT and (
            text.endswith(_UNFINISHED) or len(text) <= self._shown
        ):
            fresh = text.rstrip(_UNFINISHED)[self._shown :]
            self._shown += len(fresh)
            return fresh
        fresh = text[self._shown :]
        del self._window[: self._settled]
        self._settled = len(self._window)
        self._shown = len(self._decode(self._window))
        return fresh

    def flush(self) -> str:
        return self._decode(self._window)[self._shown :]


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """The text that is now sure not to belong to a stop string."""
        text, self._held = self._held + text, ""
        # The match that ends first wins, so the result does not depend on how the text was cut.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        return self._held

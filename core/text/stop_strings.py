"""Stop strings, matched by Knuth-Morris-Pratt: a character costs constant time for each, however long they are."""

from collections.abc import Mapping, Sequence


class _Pattern:
    """One stop string's automaton. Its failure table is built only as far as the text has ever matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.num_matched = 0  # the text ends with so many of its first characters
        self._failure = [0, 0]  # by a prefix's length: that of its longest proper suffix that is a prefix too

    def find_end(self, text: str) -> int | None:
        """Consume the text, and return the offset in it at which the first match ends."""
        if self.num_matched == 0 and self.stop[0] not in text:
            return None
        for end, character in enumerate(text, 1):
            self.num_matched = self._advance(self.num_matched, character)
            if self.num_matched == len(self.stop):
                return end
            if self.num_matched == len(self._failure):
                self._failure.append(self._advance(self._failure[-1], self.stop[self.num_matched - 1]))
        return None

    def _advance(self, state: int, character: str) -> int:
        while state and self.stop[state] != character:
            state = self._failure[state]
        return state + 1 if self.stop[state] == character else 0


class StopChecker:
    """No part of a stop string is ever emitted. Push nothing more once it has stopped."""

    def __init__(self, stops: Sequence[str], hidden_stops: Mapping[int, str] | None = None) -> None:
        """`hidden_stops` are those that are special tokens, by id. No text shows them, so they are stop tokens."""
        self._hidden_stops = hidden_stops or {}
        self._patterns = [_Pattern(stop) for stop in stops]
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str) -> str:
        """Returns the text that can no longer be part of a stop string."""
        matches = [(end, each.stop) for each in self._patterns if (end := each.find_end(text)) is not None]
        pending = self._held + text
        if matches:
            # The match that ends first wins, so the result does not depend on how the text was cut. Then the longest.
            end, self.matched = min(matches, key=lambda match: (match[0], -len(match[1])))
            start = len(self._held) + end - len(self.matched)
            self._held = ""
            return pending[:start]
        certain = len(pending) - max((each.num_matched for each in self._patterns), default=0)
        self._held = pending[certain:]
        return pending[:certain]

    def note_stop_token(self, token: int) -> None:
        self.matched = self.matched or self._hidden_stops.get(token)

    def flush(self) -> str:
        return self._held

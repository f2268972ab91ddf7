"""A scanner for recursive-descent parsers whose input is still arriving.

Each method is a generator that suspends whenever it needs more text, so a parser built from them cannot depend on
where the stream was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]  # run it with `yield from`
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


def partial_match_len(text: str, marker: str) -> int:
    """The length of the longest suffix of the text that is a proper prefix of the marker, which is short."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class Scanner:
    def __init__(self) -> None:
        self.buffer = ""  # arrived and not yet consumed
        self.at_eof = False  # no more will arrive
        self.cut_off = False  # and it was not the model that ended the text
        self._consumed: list[str] = []

    def feed(self, text: str, *, last: bool = False, cut_off: bool = False) -> None:
        self.buffer += text
        self.at_eof = last
        self.cut_off = last and cut_off

    def consume(self, count: int, sink: Sink | None = None) -> str:
        text = self.buffer[:count]
        self.buffer = self.buffer[count:]
        if text:
            self._consumed.append(text)
            if sink:
                sink(text)
        return text

    def mark(self) -> int:
        return len(self._consumed)

    def text_since(self, mark: int) -> str:
        return "".join(self._consumed[mark:])

    def rewind(self, mark: int) -> None:
        self.buffer = self.text_since(mark) + self.buffer
        del self._consumed[mark:]

    def peek(self, *literals: str) -> Scan[str]:
        """The first of the literals that comes next, or ""."""
        for literal in literals:
            while not self.at_eof and len(self.buffer) < len(literal) and literal.startswith(self.buffer):
                yield
            if literal and self.buffer.startswith(literal):
                return literal
        return ""

    def read_run(self, run: re.Pattern[str]) -> Scan[str]:
        """`run` is one class of characters, repeated. Afterwards the buffer is empty only at the end of the input."""
        start = self.mark()
        while True:
            match = run.match(self.buffer)
            self.consume(match.end() if match else 0)
            if self.buffer or self.at_eof:
                return self.text_since(start)
            yield

    def skip_space(self) -> Scan[str]:
        return self.read_run(_SPACE)

    def accept_exact(self, *literals: str) -> Scan[str]:
        return self.consume(len((yield from self.peek(*literals))))

    def accept(self, *literals: str) -> Scan[str]:
        """Skip white space, then consume one of the literals if it comes next."""
        yield from self.skip_space()
        return (yield from self.accept_exact(*literals))

    def accept_all(self, *literals: str) -> Scan[bool]:
        """Skip any run of these literals and white space, and return whether it had a literal."""
        found = False
        while (yield from self.accept(*literals)):
            found = True
        return found

    def accept_cut(self, *literals: str) -> bool:
        """Consume what is left, if the input was cut off before one of the literals was complete."""
        found = self.cut_off and any(literal.startswith(self.buffer) for literal in literals)
        self.consume(len(self.buffer) if found else 0)
        return found

    def stream_until(self, sink: Sink, *markers: str, drop_cut_marker: bool = False) -> Scan[str]:
        """Stream the text before the first marker. Returns that marker, unconsumed, or "" at the end of the input.

        With `drop_cut_marker`, the start of a marker in which the input is cut off is not streamed.
        """
        while True:
            # The match that ends first wins, since a later one may be complete while an earlier one is not.
            matches = [(at + len(marker), at, marker) for marker in markers if (at := self.buffer.find(marker)) >= 0]
            if matches:
                _, start, marker = min(matches)
                self.consume(start, sink)
                return marker
            held = max((partial_match_len(self.buffer, marker) for marker in markers), default=0)
            self.consume(len(self.buffer) - held, sink)
            if self.at_eof:
                self.consume(held, None if drop_cut_marker and self.cut_off else sink)
                return ""
            yield

    def read_until(self, *markers: str) -> Scan[tuple[str, str]]:
        """Returns the text before the first marker, and that marker as `stream_until` does."""
        pieces: list[str] = []
        marker = yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces), marker

    def parse_section(self, parse: Callable[["Scanner"], Scan[object]], *markers: str) -> Scan[str]:
        """Run a parser to which the first marker is the end of the input. Returns as `stream_until` does."""
        section = Scanner()
        parser = parse(section)

        def feed(text: str) -> None:
            section.feed(text)
            next(parser, None)

        marker = yield from self.stream_until(feed, *markers)
        section.feed("", last=True, cut_off=self.cut_off and not marker)
        next(parser, None)
        return marker

"""The ranks' logs and the requests' lines, filtered by rank and level, searched and followed."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import ClassVar, get_args

from rich.cells import chop_cells
from rich.segment import Segment
from rich.style import Style
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from tplocal.app.instance.monitor import KEPT_LINES
from tplocal.app.tui.key_priority import let_key_pass
from tplocal.app.tui.lines_view import Line, LinesView
from tplocal.app.tui.widgets import LiteralInput, titled
from tplocal.core.launch.events import NO_RANK, Level, LogLine
from tplocal.core.text.printable import printable

_LEVELS: tuple[Level, ...] = get_args(Level)
_MARGIN = Style(dim=True)
_MATCH = Style(reverse=True)
_SIGNS = {"info": " ", "warning": "W", "error": "E"}  # for eyes and terminals without colour
_LEVEL_TITLES = {"info": "", "warning": "warnings and errors", "error": "errors"}
_SOURCE_CELLS = 4
_TIME_CELLS = 9
_OWN_TIME = re.compile(r"\d\d:\d\d:\d\d ")  # opens a request's line, for apps that show none
# In a flood every row is new at each redraw, and nobody reads faster than this.
_REDRAW_SECONDS = 0.3

# A line, the part of it that one row shows, and whether that is its first.
_WrappedRow = tuple[LogLine, str, bool]


class _LogView(LinesView):
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"log--{level}" for level in _LEVELS}

    def __init__(self) -> None:
        super().__init__()
        self.rows: deque[_WrappedRow] = deque(maxlen=2 * KEPT_LINES)
        self.search_text = ""

    def line(self, number: int) -> Line:
        line, part, first = self.rows[number]
        margin = _margin(line)
        style = self.get_component_rich_style(f"log--{line.level}")
        return _row(margin if first else " " * len(margin), style, part, self.search_text)

    def resized(self) -> None:
        self.set_line_count(len(self.rows))  # the end stays in view

    def extend(self, lines: Iterable[LogLine]) -> None:
        width = self.text_width
        rows = [(line, part, not index) for line in lines for index, part in enumerate(_parts(line, width))]
        dropped = max(0, len(self.rows) + len(rows) - (self.rows.maxlen or 0))
        self.rows.extend(rows)
        if dropped and not self.following:  # what is being read stays where it is
            self.scroll_to(y=max(0, self.scroll_offset.y - dropped), animate=False, immediate=True)
        self.set_line_count(len(self.rows))

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        was_following = self.following
        super().watch_scroll_y(old_value, new_value)
        if was_following != self.following:
            self.query_ancestor(LogPanel).update_title()


def _margin(line: LogLine) -> str:
    """An older instance's lines have no time."""
    clock = time.strftime("%H:%M:%S ", time.localtime(line.at)) if line.at else ""
    return f"{clock}{'>' if line.rank == NO_RANK else line.rank:<2}{_SIGNS[line.level]} "


def _parts(line: LogLine, width: int) -> Iterator[str]:
    repeats_time = line.at and line.rank == NO_RANK and _OWN_TIME.match(line.text)
    text = line.text[_TIME_CELLS:] if repeats_time else line.text
    return _wrapped(text, max(10, width - _SOURCE_CELLS - (_TIME_CELLS if line.at else 0)))


@lru_cache(256)
def _row(margin: str, style: Style, part: str, search_text: str) -> Line:
    # Every second piece is a match.
    pieces = re.split(f"(?i)({re.escape(search_text)})", part) if search_text else [part]
    segments = (Segment(printable(text), style + _MATCH if at % 2 else style) for at, text in enumerate(pieces))
    return (Segment(margin, _MARGIN), *segments)


def _wrapped(text: str, width: int) -> Iterator[str]:
    """Far quicker than textwrap, which matters in a flood."""
    text = text.expandtabs(4)
    if not text.isascii():
        yield from chop_cells(text, width)
        return
    while len(text) > width:
        cut = text.rfind(" ", width // 4, width) + 1 or width
        yield text[:cut]
        text = text[cut:]
    yield text


class LogPanel(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "next_rank", show=False),
        Binding("l", "next_level", show=False),
        Binding("slash", "search", show=False),
        Binding("f", "follow", show=False),
        Binding("escape", "leave", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self.ranks = 0
        self.view = _LogView()
        self._search = LiteralInput(placeholder="Show only lines with this text", compact=True)
        self._kept: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self._unshown: list[LogLine] = []
        self._rank: int | None = None
        self._level: Level = "info"
        self._wrapped_at = 0  # 0 while hidden, when lines are only kept
        self.update_title()

    def compose(self) -> ComposeResult:
        yield self.view
        yield self._search

    def add(self, lines: list[LogLine]) -> None:
        self._kept.extend(lines)
        if self._wrapped_at:
            if not self._unshown:
                self._catch_up()
            self._unshown += lines

    def clear(self) -> None:
        self._kept.clear()
        self._refilter()

    @work
    async def _catch_up(self) -> None:
        await asyncio.sleep(_REDRAW_SECONDS)
        await let_key_pass()
        lines = self._unshown
        self._unshown = []
        if lines:
            self.view.extend(self._matching(lines))

    def _matching(self, lines: Iterable[LogLine]) -> Iterator[LogLine]:
        levels = _LEVELS[_LEVELS.index(self._level) :]
        search_text = self.view.search_text.lower()
        return (
            line
            for line in lines
            if self._rank in (None, line.rank)
            and line.level in levels
            and (not search_text or search_text in line.text.lower())
        )

    def on_resize(self) -> None:
        if self.size.width != self._wrapped_at:
            self._wrapped_at = self.size.width
            self._refilter()

    def on_show(self) -> None:
        self.on_resize()

    def on_hide(self) -> None:
        self._wrapped_at = 0

    def _refilter(self) -> None:
        self._unshown = []
        self.view.rows.clear()
        self.view.following = True
        self.view.extend(self._matching(self._kept))
        self.update_title()

    def update_title(self) -> None:
        rank = {None: "", NO_RANK: "requests"}.get(self._rank, f"rank {self._rank}")
        filters = ", ".join(filter(None, [rank, _LEVEL_TITLES[self._level]]))
        keys = "R rank · L level · / search · F " if self.has_focus_within else ""
        state = "following" if self.view.following else "paused"
        titled(self, f"Logs: {filters}" if filters else "Logs", keys + state)

    def on_descendant_focus(self) -> None:
        self.update_title()

    def on_descendant_blur(self) -> None:
        self.update_title()

    def action_next_rank(self) -> None:
        sources = [None, *range(self.ranks), NO_RANK]
        self._rank = sources[(sources.index(self._rank) + 1) % len(sources)] if self._rank in sources else None
        self._refilter()

    def action_next_level(self) -> None:
        self._level = _LEVELS[(_LEVELS.index(self._level) + 1) % len(_LEVELS)]
        self._refilter()

    def action_follow(self) -> None:
        self.view.following = not self.view.following
        self.view.set_line_count(len(self.view.rows))
        self.update_title()

    def action_search(self) -> None:
        self._search.display = True
        self._search.focus()

    @on(Input.Changed)
    def _searched(self, event: Input.Changed) -> None:
        self.view.search_text = event.value
        self._refilter()

    @on(Input.Submitted)
    def _keep_search(self) -> None:
        self._search.display = bool(self._search.value)
        self.view.focus()

    async def action_leave(self) -> None:
        if self._search.display:
            self._search.clear()
            self._keep_search()
        else:
            await self.run_action("screen.back_to_chat")

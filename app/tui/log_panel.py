"""The ranks' logs, all together or one rank at a time."""

from collections import deque
from collections.abc import Iterable

from rich.text import Text
from textual.events import Resize
from textual.widgets import RichLog

from tplocal.app.plan_view import plain
from tplocal.core.events import LogLine

KEPT_LINES = 1000
_LEVEL_STYLES = {"info": "", "warning": "yellow", "error": "red"}


class LogPanel(RichLog):
    BORDER_TITLE = "Logs"

    def __init__(self, classes: str) -> None:
        super().__init__(max_lines=KEPT_LINES, wrap=True, min_width=20, classes=classes)
        self.ranks = 0
        self._shown_rank: int | None = None
        self._kept: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self._wrapped_at = 0

    def add(self, lines: list[LogLine]) -> None:
        self._kept.extend(lines)
        self._write(lines)

    def next_rank(self) -> None:
        following = 0 if self._shown_rank is None else self._shown_rank + 1
        self._shown_rank = following if following < self.ranks else None
        self.border_title = "Logs" if self._shown_rank is None else f"Logs of rank {self._shown_rank}"
        self._rewrite()

    def on_resize(self, event: Resize) -> None:
        # RichLog wraps a line once, as it is written.
        if event.size.width != self._wrapped_at:
            self._wrapped_at = event.size.width
            self.call_after_refresh(self._rewrite)

    def on_hide(self) -> None:
        self._wrapped_at = 0

    def _rewrite(self) -> None:
        self.clear()
        self._write(self._kept)

    def _write(self, lines: Iterable[LogLine]) -> None:
        shown = [line for line in lines if self._shown_rank in (None, line.rank)]
        if shown and self._wrapped_at:
            rows = (
                Text.assemble((f"{line.rank} ", "dim"), plain(line.text, _LEVEL_STYLES[line.level])) for line in shown
            )
            self.write(Text("\n").join(rows), scroll_end=self.is_vertical_scroll_end)

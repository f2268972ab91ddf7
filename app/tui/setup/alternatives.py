"""Other plans and other quantisations, as rows that Enter applies."""

from dataclasses import dataclass

from textual import on
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import DataTable

from tplocal.app.tui.setup.fit_table import BATCH, CONTEXT, FIT, NAME, READING, SIZE, WRITING, FitTable, Row, bar_of
from tplocal.app.tui.setup.outcome import Choice
from tplocal.core.errors import Fix


class Alternatives(Vertical):
    @dataclass
    class Applied(Message):
        fix: Fix

    def __init__(self) -> None:
        super().__init__(id="plans", classes="panel pane")
        self._choices: list[Choice] = []
        names = NAME._replace(header="Plan or quantisation")
        reading = READING._replace(is_optional=False)
        self._table = FitTable(names, SIZE, FIT, CONTEXT, WRITING, bar_of(WRITING), reading, bar_of(READING), BATCH)

    def compose(self) -> ComposeResult:
        yield self._table

    def show(self, choices: list[Choice]) -> None:
        before = [each.label for each in self._choices[self._table.cursor_row :][:1]]
        if bool(choices) != bool(self._choices):
            self.border_subtitle = "speeds in tok/s · Enter applies" if choices else ""
        self._choices = choices
        rows = [Row("▶" if each.is_current else " ", each.label, each.fit) for each in choices]
        self._table.show(rows, next((index for index, each in enumerate(choices) if each.label in before), 0))

    @on(DataTable.RowSelected)
    def _apply(self, event: DataTable.RowSelected) -> None:
        event.stop()
        if event.cursor_row < len(self._choices):
            self.post_message(self.Applied(self._choices[event.cursor_row].fix))

"""What each rank is doing."""

from rich.table import Table
from rich.text import Text
from textual.widgets import Static

from tplocal.app.plan_view import plain
from tplocal.app.wording import device_name
from tplocal.core.events import RankProgress
from tplocal.core.plan.layout import RankPlan
from tplocal.core.plan.plan import Plan
from tplocal.core.units import format_bytes


class RankPanel(Static):
    BORDER_TITLE = "Ranks"

    def __init__(self, classes: str) -> None:
        super().__init__("None yet", classes=classes)
        self._ranks: list[RankPlan] = []
        self._states: list[Text] = []
        self._one_process = False

    def begin(self, plan: Plan) -> None:
        self._ranks, self._one_process = plan.layout.ranks, plan.layout.layerwise
        self._states = [Text("waiting")] * len(self._ranks)
        self._redraw()

    def advance(self, progress: RankProgress) -> None:
        part = f" {progress.done / progress.total:.0%}" if progress.total else ""
        self._states[progress.rank] = Text(progress.phase + part, "green" if progress.phase == "ready" else "yellow")
        if self._one_process:
            self._states = self._states[:1] * len(self._ranks)
        self._redraw()

    def end(self) -> None:
        if self._ranks:
            self._states = [Text("ended", "dim")] * len(self._ranks)
            self._redraw()

    def _redraw(self) -> None:
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(style="dim")
        table.add_column(no_wrap=True, ratio=1)
        table.add_column(justify="right", style="dim")
        table.add_column(justify="right")
        for index, (rank, state) in enumerate(zip(self._ranks, self._states, strict=True)):
            table.add_row(
                "0" if self._one_process else str(index),
                plain(device_name(rank.gpu)),
                format_bytes(rank.memory.total),
                state,
            )
        self.update(table)

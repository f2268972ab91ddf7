"""A launch as it happens: its state, ranks, logs and errors, and the chat."""

import time
from collections import deque
from collections.abc import Callable
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Static

from tplocal.app.plan_view import plain, problem_view
from tplocal.app.tui.background import in_background
from tplocal.app.tui.chat_panel import ChatPanel
from tplocal.app.tui.log_panel import KEPT_LINES, LogPanel
from tplocal.app.tui.rank_panel import RankPanel
from tplocal.app.wording import download_status, launch_summary, problem_text
from tplocal.core.errors import Problem, TplocalError
from tplocal.core.events import DownloadProgress, Event, LogLine, Notice, Planned, RankProgress, StateChanged
from tplocal.core.session import Session
from tplocal.core.settings import Settings

_REFRESH_SECONDS = 0.1
_STATE_STYLES = {"ready": "bold green", "failed": "bold red"}


class RunScreen(Screen[None]):
    AUTO_FOCUS = "ChatInput"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f2", "toggle_logs", "Logs"),
        Binding("f3", "next_rank", "Filter by rank"),
        Binding("ctrl+s", "stop", "Stop model", priority=True),
    ]

    def __init__(self, settings: Settings, serve: Callable[[Session], str]) -> None:
        super().__init__()
        # The session's threads append and a timer drains, so a flood cannot swamp the event loop.
        self._events: deque[Event] = deque()
        self._lines: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self.session = Session(settings, self._collect)
        self._serve = serve
        self._summary = settings.model
        self._detail = ""
        self._address = ""
        self._download: tuple[float, int] | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="status")
        with VerticalScroll(id="errors", classes="panel"):
            yield Static()
        with Container(id="body"):
            with Vertical(id="side"):
                yield RankPanel(classes="panel")
                yield LogPanel(classes="panel")
            yield ChatPanel(self.session)
        yield Footer()

    def on_mount(self) -> None:
        self.session.start()
        self.set_interval(_REFRESH_SECONDS, self._drain)
        self._open_api()

    @work
    async def _open_api(self) -> None:
        try:
            self._address = await in_background(lambda: self._serve(self.session))
            self._show_status()
        except TplocalError as error:
            self._events.append(
                Notice(Problem(error.code, "warning", f"The API is off. {error.message}", error.remedy))
            )

    def _collect(self, event: Event) -> None:
        if isinstance(event, LogLine):
            self._lines.append(event)
        else:
            self._events.append(event)

    def _drain(self) -> None:
        if self._events:
            while self._events:
                self._apply(self._events.popleft())
            self._show_status()
        if self._lines:
            self.query_one(LogPanel).add([self._lines.popleft() for _ in range(len(self._lines))])

    def _apply(self, event: Event) -> None:
        match event:
            case Planned(plan):
                self._summary = launch_summary(plan)
                self.query_one(RankPanel).begin(plan)
                self.query_one(LogPanel).ranks = plan.layout.tp
            case DownloadProgress(done_bytes):
                since, first_bytes = self._download = self._download or (time.monotonic(), done_bytes)
                self._detail = download_status(event, done_bytes - first_bytes, time.monotonic() - since)
            case RankProgress(rank, pid, phase, done):
                self.query_one(RankPanel).advance(event)
                if not done:
                    self._lines.append(LogLine(rank, "info", f"{phase} (pid {pid})" if phase == "starting" else phase))
            case Notice(problem) if problem.severity == "info":
                self.query_one(ChatPanel).note(problem.message)
            case Notice(problem):
                # In the transcript it scrolls away, and leaves a small terminal to the chat.
                self.query_one(ChatPanel).note(problem_text(problem), "warning")
            case StateChanged(state, failure):
                self._detail = ""
                if state in ("failed", "stopped"):
                    self.query_one(RankPanel).end()
                if failure:
                    self._show_failure(failure)

    def _show_status(self) -> None:
        state = self.session.state
        detail = self._detail or (f"API at {self._address}" if state == "ready" and self._address else "")
        label = (state.capitalize(), _STATE_STYLES.get(state, "bold yellow"))
        self.query_one("#status", Static).update(
            Text.assemble(label, "  ", plain(self._summary), "\n", plain(detail, "dim"))
        )

    def _show_failure(self, failure: TplocalError) -> None:
        panel = self.query_one("#errors")
        panel.display = True
        panel.border_title, panel.border_subtitle = "Errors", "Ctrl+S goes back to the setup"
        panel.query_one(Static).update(_failure_view(failure))

    def action_toggle_logs(self) -> None:
        self.toggle_class("-logs")
        self.query_one("LogPanel" if self.has_class("-logs") else "ChatInput").focus()

    def action_next_rank(self) -> None:
        if self.has_class("-narrow") and not self.has_class("-logs"):
            self.action_toggle_logs()
        self.query_one(LogPanel).next_rank()

    @work(exclusive=True, group="stop")
    async def action_stop(self) -> None:
        await in_background(self.session.stop)
        self.dismiss()


def _failure_view(failure: TplocalError) -> RenderableType:
    details = [f"Log: {failure.log_path}" if failure.log_path else "", failure.evidence]
    problem = Problem(failure.code, "error", failure.message, failure.remedy)
    return Group(problem_view(problem), *(plain(detail, "dim") for detail in details if detail))

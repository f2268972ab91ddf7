"""A launch as it happens: its state, cards, requests, logs and errors, and the chat."""

import socket
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Vertical
from textual.widgets import Footer

from tplocal.app.instance import client
from tplocal.app.instance.protocol import (
    PASSING_NOTICES,
    ApiAccess,
    CancelRequest,
    Failure,
    GetApiAccess,
    Status,
    Stop,
    Update,
    Watch,
)
from tplocal.app.render.wording import problem_text
from tplocal.app.tui.chat.panel import ChatPanel
from tplocal.app.tui.dialogs import Choose, Confirm
from tplocal.app.tui.instance_call import Connect, InstanceCall
from tplocal.app.tui.key_priority import let_key_pass
from tplocal.app.tui.page import Page, command
from tplocal.app.tui.run.arrangement import Arrangement, arrange
from tplocal.app.tui.run.log_panel import LogPanel
from tplocal.app.tui.run.members import MembersPanel, model_behind, remark
from tplocal.app.tui.run.rank_panel import RankPanel
from tplocal.app.tui.run.request_panel import RequestPanel
from tplocal.app.tui.run.status_panels import ErrorPanel, StatusHeader
from tplocal.app.tui.run.vitals import Vitals
from tplocal.core.errors import Problem
from tplocal.core.settings import as_flags

_GONE = Problem("gone", "error", "The instance is gone without a word, so it was probably killed.", "See: tplocal ps")


class RunScreen(Page):
    AUTO_FOCUS = "ChatInput"
    CAN_RELAUNCH: ClassVar[bool]
    INTRODUCTION = (
        "Type a message and press Enter. One that is sent while the model loads waits for it. Conversations are saved "
        "as they go. Other programs reach the model at the address at the top.\n\n"
        "A rank is the process that runs one card's part of the model. The cache holds the conversations that are "
        "being answered, and a prompt reuses what it shares with earlier ones. Drafts are the share of speculated "
        "tokens that were accepted. Drag over text to select it, and copy it with Ctrl+C."
    )
    PLAIN_KEYS: ClassVar[dict[str, str]] = {
        "enter, ctrl+j": "Send; start a new line",
        "tab": "Go to the next panel",
        "delete": "In the requests: cancel the highlighted one",
        "r, l, /, f": "In the logs: filter by rank, by level, by text; follow",
    }
    PALETTE: ClassVar[dict[str, str]] = {"copy_address": "Copy the address of the API"}
    BINDINGS: ClassVar[list[BindingType]] = [
        command("f4", "logs", "Logs", "Show the logs in full, or go back"),
        command("f5", "details", "Details", "Fold or unfold the cards and the requests"),
        command("f7", "members", "", "Turn the screen and the chat to another of the served models"),
        command("f8", "connect", "Connect", "Show how to connect a client"),
    ]

    def __init__(self, connect: Connect, connect_chat: Connect | None = None, model: str = "") -> None:
        """`model` is shown until the instance answers."""
        super().__init__()
        self.status = Status(model=model)
        self._connect = connect
        self._connect_chat = connect_chat  # without it, the chat goes to the model on the screen
        self._member_chosen = False  # likewise with this
        self._unfolded: bool | None = None  # None leaves it to the room there is
        self._logs_in_full = False
        self._told_of_no_gpu = False
        self._arrangement: Arrangement | None = None
        self._header = StatusHeader()
        self._vitals = Vitals(self._header.speeds)
        self._ranks = RankPanel()
        self._members = MembersPanel()
        self._requests = RequestPanel()
        self._logs = LogPanel()
        self._side = Vertical(self._members, self._requests, self._logs, id="side")
        self._errors = ErrorPanel(can_relaunch=self.CAN_RELAUNCH)
        self._chat = ChatPanel(self._open_chat)
        self._arrange()

    def compose(self) -> ComposeResult:
        yield from (self._header, self._errors, self._vitals, self._ranks)
        yield Container(self._chat, self._side, id="body")
        yield Footer()

    def on_mount(self) -> None:
        self._show(self.status)
        self._watch()

    def on_resize(self, event: events.Resize) -> None:
        self._arrange()
        self._draw()
        if self.focused and not all(node.display for node in self.focused.ancestors_with_self):
            self._focus_what_shows()

    def _open_chat(self) -> socket.socket:
        return self._connect_chat() if self._connect_chat and not self._member_chosen else self._connect()

    def follow(self, connect: Connect, model: str) -> None:
        """Turn to another launch. The conversation and the logs stay."""
        self._connect = connect
        self._member_chosen = False
        self._show(Status(model=model, members=self.status.members))
        self._watch()

    @work(exclusive=True, group="turn")
    async def choose_member(self, name: str) -> None:
        """Turn the screen and the chat to another model of the same process."""
        self._logs.clear()
        model = next((each.model for each in self.status.members if each.name == name), name)
        self.follow(partial(client.connect, name), model)
        self._member_chosen = True

    @work(exclusive=True, group="watch")
    async def _watch(self) -> None:
        async for reply in InstanceCall(self._connect, Watch()):
            if isinstance(reply, Update):
                await let_key_pass()
                if reply.status != self.status:
                    self._show(reply.status)
                if reply.lines:
                    self._logs.add(reply.lines)
        if not self.status.ended:
            self._show(replace(self.status, state="failed", ranks=(), requests=(), failure=Failure(_GONE)))
        self._launch_ended()

    def _launch_ended(self) -> None:
        pass

    def _show(self, status: Status) -> None:
        before = self.status
        self.status = status
        self._arrange()
        self._draw()
        self._logs.ranks = len(status.ranks)
        self._chat.show(status)
        self._show_notices(before)
        if status.failure != before.failure:
            self._errors.show(status.failure)
        if (status.members, status.name) != (before.members, before.name):
            self._members.show(status)
        if status.state != before.state or self._possible(status) != self._possible(before):
            self.refresh_bindings()

    def _draw(self) -> None:
        self._header.show(self.status)
        self._ranks.show(self.status)
        self._requests.show(self.status)
        if self._vitals.display:
            self._vitals.redraw()

    def _show_notices(self, before: Status) -> None:
        for problem in before.notices:
            if problem.code in PASSING_NOTICES and problem not in self.status.notices:
                self._chat.withdraw_note(problem_text(problem))
        for problem in (each for each in self.status.notices if each not in before.notices):
            if problem.code == "no-gpu":  # every model brings it, but it is about the machine
                if self._told_of_no_gpu:
                    continue
                self._told_of_no_gpu = True
            offer = f" F6 relaunches with {as_flags(problem.fix)}." if problem.fix and self.CAN_RELAUNCH else ""
            self._chat.note(problem_text(problem) + offer, "dim" if problem.severity == "info" else "yellow")

    def _arrange(self) -> None:
        new = arrange(self.app.size, self.status, unfolded=self._unfolded, logs_in_full=self._logs_in_full)
        if new == self._arrangement:
            return
        self._arrangement = new
        self._vitals.display = new.vitals
        self._ranks.display = bool(new.graph_rows)
        self._ranks.set_graph_rows(max(1, new.graph_rows))
        self._chat.display = new.chat
        self._side.display = new.requests or new.logs
        self._members.display = new.members
        self._requests.display = new.requests
        self._logs.display = new.logs
        self._header.shows_figures = not new.vitals
        self._header.shows_members = not new.members

    @staticmethod
    def _possible(status: Status) -> dict[str, bool]:
        return {
            "stop": not status.ended,
            "members": any(each.name != status.name for each in status.members) and len(status.members) > 1,
            "connect": bool(status.api_url and status.context),
            "copy_address": bool(status.api_url),
        }

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._possible(self.status).get(action, True)

    def _rearrange(self) -> None:
        self._arrange()
        self._draw()
        self._focus_what_shows()

    def _focus_what_shows(self) -> None:
        if self._logs_in_full:
            self._logs.view.focus()
        else:
            (self.query_one("ChatInput") if self._chat.display else self._requests.rows).focus()

    def action_details(self) -> None:
        self._unfolded = self._logs_in_full or not self._side.display
        self._logs_in_full = False
        self._rearrange()

    def action_logs(self) -> None:
        self._logs_in_full = not self._logs_in_full
        self._rearrange()

    def action_back_to_chat(self) -> None:
        self._logs_in_full = False
        self._arrange()
        if not self._chat.display:
            self._unfolded = None
        self._rearrange()

    def action_members(self) -> None:
        status = self.status
        choices = [
            (each.name, each.name, " · ".join(filter(None, [each.state, remark(each), model_behind(each)])))
            for each in sorted(status.members, key=lambda each: each.name == status.name)
        ]

        def turn(name: str | None) -> None:
            if name and name != self.status.name:
                self.choose_member(name)

        self.app.push_screen(Choose("Models", lambda: choices), turn)

    @work(exclusive=True, group="connect")
    async def action_connect(self) -> None:
        from tplocal.app.tui.run.connect_dialog import ConnectDialog

        status = self.status
        replies = [each async for each in InstanceCall(self._connect, GetApiAccess()) if isinstance(each, ApiAccess)]
        if self.is_active:
            self.app.push_screen(ConnectDialog(status, replies[0] if replies else None))

    def action_copy_address(self) -> None:
        self.app.copy_to_clipboard(self.status.api_url)
        self.show_notice(f"Copied {self.status.api_url}")

    @on(RequestPanel.CancelWanted)
    def _cancel_request(self, wanted: RequestPanel.CancelWanted) -> None:
        request = wanted.request
        call = InstanceCall(self._connect, CancelRequest(request.id))

        def cancel() -> None:
            self.run_worker(call.finish())

        question = f"End the request of {request.client} to {request.route}? It gets an error after the text so far."
        self._confirm(question, "End it", cancel)

    def _confirm(self, question: str, verb: str, act: Callable[[], None]) -> None:
        self.app.push_screen(Confirm(question, verb), lambda agreed: act() if agreed else None)

    def _stop(self) -> None:
        self.run_worker(InstanceCall(self._connect, Stop()).finish())

"""The open requests and the latest ended ones, a row each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList, Static

from tplocal.app.instance.protocol import RequestStatus, Status
from tplocal.app.render.wording import format_speed
from tplocal.app.tui.run.arrangement import is_older
from tplocal.app.tui.run.gauges import BAD, DIM, WARN, fitted, literal, meter
from tplocal.app.tui.widgets import titled
from tplocal.core.client.request_trace import CANCELLED
from tplocal.core.units import format_seconds

_STATE_CELLS = 12  # at least
_PROMPT_WORDS_CELLS = len("prompt 100% ")
_SHORTEST_BAR_CELLS = 4
_ENDS = {"length": "at the limit", "tool_calls": "tool calls", "cancelled": "client left"}
_NONE_YET = "Requests from the API and the chat show here."
_OLDER = "An older tplocal runs this instance. Its requests show only in the logs."


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _count(tokens: int) -> str:
    return "-" if not tokens else f"{tokens:,}" if tokens < 10_000 else f"{tokens / 1000:.0f}k"


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.1f} s" if seconds < 99.9 else format_seconds(seconds)


class _Column(NamedTuple):
    title: str
    cells: int
    text: Callable[[RequestStatus], str]
    from_width: int = 0  # of the list


_FIGURES = (
    _Column("Prompt", 7, lambda each: _count(each.prompt_tokens)),
    _Column("Cached", 7, lambda each: _share(each.cached_tokens, each.prefilled_tokens and each.prompt_tokens)),
    _Column("Out", 6, lambda each: _count(each.output_tokens)),
    _Column("Tok/s", 6, lambda each: format_speed(each.tokens_per_second)),
    _Column("Drafts", 7, lambda each: _share(each.accepted_draft_tokens, each.draft_tokens)),
    _Column("First", 8, lambda each: _duration(each.first_token_seconds), from_width=90),
    _Column("Time", 8, lambda each: _duration(each.seconds), from_width=70),
)


def is_reading(request: RequestStatus) -> bool:
    """Whether a part of its prompt is known to be done, and the rest is not."""
    return request.open and 0 < request.prefilled_tokens < request.prompt_tokens


def _state(request: RequestStatus, status: Status, cells: int) -> Content:
    if request.error == CANCELLED:
        return Content.styled("cancelled", WARN)
    if request.error:
        return literal(request.error.partition(" (")[0], BAD)  # where it was raised is for the log
    if not request.open:
        return Content.styled(_ENDS.get(request.finish_reason, "done"), DIM)
    if request.output_tokens:
        return Content.styled("answering", "bold $text-accent")
    if not request.submitted:
        return Content.styled("arriving" if status.state == "ready" else "awaits model", WARN)
    if not request.prefilled_tokens and status.load and status.load.waiting:
        return Content.styled("queued", WARN)
    share = request.prefilled_tokens / max(1, request.prompt_tokens)
    bar_cells = cells - _PROMPT_WORDS_CELLS - 1
    bar = meter(share, bar_cells) if bar_cells >= _SHORTEST_BAR_CELLS else ""
    return Content.assemble((f"prompt {share:4.0%} ", "bold $text-primary"), bar)


class _Layout:
    """The columns that fit a width."""

    def __init__(self, width: int) -> None:
        self._figures = [column for column in _FIGURES if width >= column.from_width]
        self._figure_cells = sum(column.cells for column in self._figures)
        self._route_cells = 22 if width >= 104 else 0
        room = width - self._figure_cells - self._route_cells
        self._client_cells = max(8, min(28, (room - _STATE_CELLS + 10) // 2, room - _STATE_CELLS))
        self._state_cells = max(1, room - self._client_cells)

    def header(self) -> Content:
        words = "Client".ljust(self._client_cells) + ("Route".ljust(self._route_cells) if self._route_cells else "")
        figures = "".join(column.title.rjust(column.cells) for column in self._figures)
        return Content.styled(words + "State".ljust(self._state_cells) + figures, DIM)

    def row(self, request: RequestStatus, status: Status) -> Content:
        style = "" if request.open else DIM
        client = request.client.removesuffix("@127.0.0.1").removesuffix("@::1")
        if len(client) >= self._client_cells and "@" not in client:
            client = client.partition("/")[0]  # without its version
        parts = [fitted(literal(client, style), self._client_cells - 1), Content(" ")]
        if self._route_cells:
            parts += [fitted(literal(request.route.removeprefix("POST "), DIM), self._route_cells - 1), Content(" ")]
        state = _state(request, status, self._state_cells)
        if request.error and request.error != CANCELLED and not request.output_tokens:  # it has no figures to speak of
            return Content.assemble(*parts, state)
        figures = "".join(column.text(request).rjust(column.cells) for column in self._figures)
        return Content.assemble(*parts, fitted(state, self._state_cells), (figures, style or "bold"))


class RequestPanel(Vertical):
    """Not a `DataTable`, which draws all its cells again when one changes, and would hold up keys twice a second."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("delete", "cancel", show=False),
        Binding("escape", "screen.back_to_chat", show=False),
    ]

    @dataclass
    class CancelWanted(Message):
        request: RequestStatus

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self.rows = OptionList(classes="rows")
        self._header = Static()
        self._status = Status(model="")
        self._requests: tuple[RequestStatus, ...] = ()  # as the rows have them
        self._drawn: list[Content] = []

    def compose(self) -> ComposeResult:
        yield self._header
        yield self.rows

    def on_resize(self) -> None:
        self._draw()

    def on_descendant_focus(self) -> None:
        if self._requests and self.rows.highlighted is None:
            self.rows.highlighted = 0
        self._explain()

    def on_descendant_blur(self) -> None:
        self._explain()

    def show(self, status: Status) -> None:
        self._status = status
        self._draw()

    @property
    def _highlighted(self) -> RequestStatus | None:
        index = self.rows.highlighted
        return self._requests[index] if index is not None and index < len(self._requests) else None

    def _draw(self) -> None:
        if not (width := self.size.width):
            return
        status = self._status
        layout = _Layout(width - 1)  # for the scrollbar
        highlighted = self._highlighted
        self._requests = status.requests or ()
        nothing = Content.styled(_OLDER if is_older(status) else _NONE_YET, DIM)
        if (header := layout.header() if self._requests else nothing) != self._header.content:
            self._header.update(header)
        self._set_rows([layout.row(request, status) for request in self._requests])
        ids = [request.id for request in self._requests]
        if highlighted and highlighted.id in ids:  # the highlight stays with its request
            self.rows.highlighted = ids.index(highlighted.id)
        elif ids and self.rows.has_focus:
            self.rows.highlighted = 0
        self._explain()

    def _set_rows(self, rows: list[Content]) -> None:
        for index, (row, drawn) in enumerate(zip(rows, self._drawn, strict=False)):
            if not row.is_same(drawn):
                self.rows.replace_option_prompt_at_index(index, row)
        if added := rows[len(self._drawn) :]:
            self.rows.add_options(added)
        for index in reversed(range(len(rows), len(self._drawn))):
            self.rows.remove_option_at_index(index)
        self._drawn = rows

    @on(OptionList.OptionHighlighted)
    def _explain(self) -> None:
        load = self._status.load
        title = f"Requests: {load.running} running, {load.waiting} queued" if load else "Requests"
        request = self._highlighted if self.rows.has_focus else None
        if request:
            outcome = "Del cancels" if request.open else f"{request.status} {request.error}".strip()
            titled(self, title, f"{request.route} · {outcome} · Esc goes back")
        else:
            titled(self, title, "Tab here, and Del cancels one" if any(each.open for each in self._requests) else "")

    def action_cancel(self) -> None:
        if (request := self._highlighted) and request.open:
            self.post_message(self.CancelWanted(request))
        elif request:
            self.notify("That request has already ended.")

"""The top of the run screen: what runs, where to reach it and how it is doing, or why it failed."""

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalGroup, VerticalScroll
from textual.content import Content
from textual.style import Style
from textual.widgets import Static

from tplocal.app.instance.protocol import Failure, Status, Transfer
from tplocal.app.render.rich_text import plain
from tplocal.app.render.wording import format_speed
from tplocal.app.tui.page import WIDE_CELLS
from tplocal.app.tui.run.gauges import DIM, graph, labelled, literal, meter, state_style
from tplocal.app.tui.run.members import members_line
from tplocal.app.tui.run.request_panel import is_reading
from tplocal.app.tui.run.speeds import Speeds
from tplocal.app.tui.widgets import titled
from tplocal.core.protocol.reports import SchedulerStats
from tplocal.core.settings import as_flags
from tplocal.core.units import format_bytes, format_seconds


class StatusHeader(VerticalGroup):
    """Below its title, it says in a line each what the screen has no panel for."""

    def __init__(self) -> None:
        super().__init__()
        self.speeds = Speeds()
        self.shows_figures = True
        self.shows_members = True
        self._title = Static(id="title")
        self._address = Static(id="address")
        self._lines = Static(id="figures")
        self._num_lines = 0

    def compose(self) -> ComposeResult:
        yield Horizontal(self._title, self._address, id="top")
        yield self._lines

    def on_resize(self) -> None:
        self.show(self.speeds.status)

    def show(self, status: Status) -> None:
        self.speeds.note(status)
        roomy = self.size.width >= WIDE_CELLS
        state = "Preparing" if status.state == "new" else status.state.capitalize()
        layout = literal(f"  {status.layout}" if roomy else "", DIM)
        title = Content.assemble(
            (f"{state}  ", f"bold {state_style(status.state)}"), literal(status.model, "bold"), layout
        )
        if title != self._title.content:
            self._title.update(title, layout=False)
        address = literal(f" {status.api_url}" if status.state in ("ready", "asleep") else "")
        if address != self._address.content:
            self._address.update(address.stylize(Style.from_meta({"@click": "screen.connect"}), 1))
        lines = [members_line(status)] if self.shows_members and len(status.members) > 1 else []
        if self.shows_figures:
            lines.append(self._figures(status, roomy))
            if status.expert_hit_rate is not None:
                lines.append(_expert_traffic(status.expert_hit_rate, status.expert_bytes_per_second))
        self._lines.display = bool(lines)
        if lines:
            self._lines.update(Content("\n").join(lines), layout=len(lines) != self._num_lines)
        self._num_lines = len(lines)

    def _figures(self, status: Status, roomy: bool) -> Content:
        if status.download:
            return _download(status.download, 40 if roomy else 16)
        if status.state == "asleep":
            return literal("Its memory is free. The next message or request launches it again.", DIM)
        if status.state != "ready" or status.load is None:
            hint = "Its memory is free." if status.ended else f"{_awaited(status)}F12 cancels."
            return literal(f"{hint} {status.layout}" if status.layout and not roomy else hint, DIM)
        return self._serving_figures(status, status.load, roomy)

    def _serving_figures(self, status: Status, load: SchedulerStats, roomy: bool) -> Content:
        speeds = self.speeds
        parts = [] if status.embeds else [labelled("", format_speed(speeds.answer), " tok/s")]
        if speeds.planned_answer:
            parts[0] += labelled(", plan ", speeds.planned_answer)
        if roomy and speeds.speculates:
            parts.append(labelled("", f"{status.tokens_per_step:.1f}", " a step"))
        if reading := next(filter(is_reading, status.requests or ()), None):
            parts.append(labelled("prompt ", f"{reading.prefilled_tokens / reading.prompt_tokens:.0%}"))
        elif status.first_token_seconds is not None:
            parts.append(labelled("first token " if roomy else "first ", f"{status.first_token_seconds:.2f}", " s"))
        parts.append(labelled("cache ", f"{load.held_pages / max(1, load.total_pages):.0%}"))
        parts.append(labelled("", str(load.running), " running"))
        if load.waiting or roomy:
            parts.append(labelled("", str(load.waiting), " queued"))
        figures = Content("  ").join(parts)
        width = self.size.width - figures.cell_length - 4  # the padding, and a gap
        [history] = graph(speeds.throughput, max(speeds.throughput, default=0), width, 1, "$accent")
        return Content.assemble(figures, "  ", history)


def _awaited(status: Status) -> str:
    """What the states before a plan may take long over."""
    if status.state == "new":
        return "The server is getting ready. "
    if status.state == "planning" and status.pool and not status.layout:
        return "If another model must make room, its requests finish first. "
    return ""


def _expert_traffic(hit_rate: float, bytes_per_second: float) -> Content:
    fetched = labelled("  ", f"{format_bytes(bytes_per_second)}/s", " from RAM to rank 0")
    return labelled("Experts ", f"{hit_rate:.0%}", " found in the cache") + fetched


def _download(transfer: Transfer, width: int) -> Content:
    done = transfer.done_bytes
    total = transfer.total_bytes
    rate = transfer.bytes_per_second
    pace = f" at {format_bytes(rate)}/s, {format_seconds((total - done) / rate)} left" if rate else ""
    return meter(done / max(1, total), width) + f" {format_bytes(done)} of {format_bytes(total)}{pace}"


class ErrorPanel(VerticalScroll):
    def __init__(self, *, can_relaunch: bool) -> None:
        super().__init__(classes="panel")
        titled(self, "Error")
        self._can_relaunch = can_relaunch
        self._content = Static()

    def compose(self) -> ComposeResult:
        yield self._content

    def show(self, failure: Failure | None) -> None:
        self.display = failure is not None
        if failure is None:
            return
        problem = failure.problem
        parts: list[RenderableType] = [plain(problem.message, "bold")]
        if problem.remedy:
            parts.append(plain(problem.remedy))
        if self._can_relaunch:
            keys = {"F6": f"relaunches with {as_flags(problem.fix)}"} if problem.fix else {}
            keys |= {"F12": "launches again", "F2": "changes the setup"}
            parts.append(Text("  ").join(Text.assemble((key, "bold reverse"), " ", does) for key, does in keys.items()))
        details = [failure.evidence, failure.log_path and f"Log: {failure.log_path}"]
        self._content.update(Group(*parts, *(plain(detail, "dim") for detail in details if detail)))
        self.scroll_home(animate=False)

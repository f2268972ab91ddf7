"""The row of tiles on a large terminal: the speeds beside the plan's, the throughput's history, and the caches."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Digits, Static

from tplocal.app.instance.protocol import Status
from tplocal.app.render.wording import format_speed
from tplocal.app.tui.run.gauges import DIM, graph, labelled, meter
from tplocal.app.tui.run.speeds import Speeds
from tplocal.app.tui.widgets import titled
from tplocal.core.units import format_bytes

_ROWS = 3
_LABEL_CELLS = 8


class _Tile(Horizontal):
    """A large figure, and three short lines beside it."""

    def __init__(self, title: str, id: str) -> None:
        super().__init__(classes="panel", id=id)
        titled(self, title)
        self._digits = Digits()
        self._lines = Static()

    def compose(self) -> ComposeResult:
        yield self._digits
        yield self._lines

    def show(self, figure: str, *lines: Content) -> None:
        if figure != self._digits.value:
            self._digits.update(figure)
        _update(self._lines, list(lines))


class Vitals(Horizontal):
    def __init__(self, speeds: Speeds) -> None:
        super().__init__()
        self._speeds = speeds
        self._answer = _Tile("Writing", "answer")
        self._first_token = _Tile("First token", "first-token")
        self._throughput = Static(classes="panel", id="throughput")
        self._caches = Static(classes="panel", id="caches")

    def compose(self) -> ComposeResult:
        yield from (self._answer, self._first_token, self._throughput, self._caches)

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        speeds = self._speeds
        status = speeds.status
        self._answer.show(
            format_speed(speeds.answer).replace(",", ""),
            Content.styled("tok/s", DIM),
            labelled("plan ", speeds.planned_answer) if speeds.planned_answer else Content(),
            labelled("", f"{status.tokens_per_step:.1f}", " a step") if speeds.speculates else Content(),
        )
        planned = status.planned_prompt_tokens_per_second
        self._first_token.show(
            _seconds(status.first_token_seconds),
            Content.styled("seconds", DIM),
            labelled("reading ", format_speed(speeds.prompt), " tok/s"),
            labelled("plan    ", format_speed(planned), " tok/s") if planned else Content(),
        )
        top = max([*speeds.throughput, *status.planned_tokens_per_second], default=0)
        _update(self._throughput, graph(speeds.throughput, top, self._throughput.size.width, _ROWS, "$accent"))
        titled(self._throughput, "Throughput", f"{status.tokens_per_second:,.0f} tok/s")
        _update(self._caches, [self._share(*each) for each in _cache_shares(status).items()])
        fetched = f"{format_bytes(status.expert_bytes_per_second)}/s from RAM"
        titled(self._caches, "Caches", "" if status.expert_hit_rate is None else fetched)

    def _share(self, label: str, share: float | None) -> Content:
        bar = meter(share or 0, max(0, self._caches.size.width - _LABEL_CELLS - 5))
        figure = "-" if share is None else f"{share:.0%}"
        return Content.assemble((label.ljust(_LABEL_CELLS), DIM), bar, (figure.rjust(5), "bold"))


def _update(widget: Static, lines: list[Content]) -> None:
    content = Content("\n").join(lines)
    if not (isinstance(widget.content, Content) and content.is_same(widget.content)):
        widget.update(content, layout=False)


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.{2 if seconds < 9.99 else 1 if seconds < 99.9 else 0}f}"


def _cache_shares(status: Status) -> dict[str, float | None]:
    """What running requests hold of the KV cache, and the hit rates of the prefix cache and the experts' cache."""
    load = status.load
    shares = {"in use": load.held_pages / max(1, load.total_pages) if load else None}
    if status.requests is not None:
        begun = [each for each in status.requests if each.prefilled_tokens]
        prompt_tokens = sum(each.prompt_tokens for each in begun)
        shares["reused"] = sum(each.cached_tokens for each in begun) / prompt_tokens if prompt_tokens else None
    if status.expert_hit_rate is not None:
        shares["experts"] = status.expert_hit_rate
    return shares

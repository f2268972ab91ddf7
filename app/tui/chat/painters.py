"""How a turn looks, and the chat before its first one."""

from rich.align import Align
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from tplocal.app.render.rich_text import plain
from tplocal.app.tui.chat.markdown import Canvas, GrowingMarkdown
from tplocal.app.tui.chat.outline import Turn, Welcome
from tplocal.app.tui.lines_view import BLANK, Line
from tplocal.core.units import counted

_INDENT = Segment("  ")


class TurnPainter:
    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._reasoning = GrowingMarkdown(canvas, "dim italic", Segment("  │ ", Style(dim=True)))
        self._answer = GrowingMarkdown(canvas, margin=_INDENT)
        self._drawn: tuple[Turn, list[Line]] | None = None

    def lines(self, turn: Turn) -> list[Line]:
        if self._drawn is None or self._drawn[0] != turn:
            self._drawn = turn, [*self._question(turn), BLANK, *self._reply(turn), *self._ending(turn), BLANK]
        return self._drawn[1]

    def _question(self, turn: Turn) -> list[Line]:
        canvas = self._canvas
        tint = canvas.style("tint")
        margin = Segment("▶ " if turn.picked else "▌ ", canvas.style("accent") + tint)
        texts = [
            plain(part, "bold") if isinstance(part, str) else plain(f"▣ Image: {part.label}", "accent")
            for part in turn.exchange.question_parts()
        ]
        texts += [plain(f"▣ File: {file.label}", "accent") for file in turn.exchange.files]
        return [line for text in texts for line in canvas.lines(text, margin, fill=tint)]

    def _reply(self, turn: Turn) -> list[Line]:
        exchange = turn.exchange
        heading = [plain(f"● {turn.model}", "model")] if turn.model else []
        if exchange.reasoning:
            label = f"{'▾' if turn.unfolded else '▸'} Reasoning, {counted(len(exchange.reasoning.split()), 'word')}"
            heading.append(_link(label, "fold", turn.index))
        lines = self._canvas.lines(Text("  ").join(heading)) if heading else []
        if exchange.reasoning and turn.unfolded:
            lines += [*self._reasoning.lines(exchange.reasoning), BLANK]
        lines += self._answer.lines(exchange.answer)
        return lines + self._canvas.lines(plain(exchange.error, "red"), _INDENT) if exchange.error else lines

    def _ending(self, turn: Turn) -> list[Line]:
        exchange = turn.exchange
        if turn.activity:
            return self._canvas.lines(plain(turn.activity, "dim"), _INDENT)
        figures = plain(exchange.figures if exchange.finished else "interrupted", "dim")
        links = [_link(action, action, turn.index) for action in ("copy", "edit", "regenerate")]
        if exchange.others and turn.last:
            links.append(_link(counted(len(exchange.others), "other version"), "version", turn.index))
        together = Text("  ").join([*filter(None, [figures]), *links])
        width = self._canvas.width - _INDENT.cell_length
        fits = not figures or together.cell_len <= width
        rows = [together] if fits else [*_in_rows(figures.plain, width), Text("  ").join(links)]
        return [line for row in rows for line in self._canvas.lines(row, _INDENT)]


def _in_rows(figures: str, width: int) -> list[Text]:
    """Broken between figures, so that each keeps its unit."""
    rows: list[str] = []
    for figure in figures.split(" · "):
        if rows and len(joined := f"{rows[-1]} · {figure}") <= width:
            rows[-1] = joined
        else:
            rows.append(figure)
    return [plain(row, "dim") for row in rows]


def _link(label: str, action: str, index: int) -> Text:
    text = Text.assemble((label, Style(dim=True, meta={"@click": f"act('{action}', {index})"})))
    text.stylize("accent")
    return text


def welcome_lines(canvas: Canvas, welcome: Welcome, room: int) -> list[Line]:
    """Centred in so many lines. What does not fit is left out, so that it never pushes a note out of view."""
    keys = Table.grid(padding=(0, 2))
    keys.add_column(justify="right", style="accent")
    keys.add_column(style="dim")
    for row in welcome.keys:
        keys.add_row(*row)
    texts = filter(None, [plain(welcome.model, "model"), plain(welcome.facts, "dim")])
    heading = [line for text in texts for line in canvas.lines(Align.center(text))]
    for lines in ([*heading, BLANK, *canvas.lines(Align.center(keys))], heading):
        if len(lines) <= room:
            return [*[BLANK] * ((room - len(lines)) // 2), *lines, BLANK]
    return []

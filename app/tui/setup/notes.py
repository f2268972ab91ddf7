"""The plan's problems and remarks, which name the form's fields, and the whole plan on request."""

from collections.abc import Sequence
from functools import cache, partial

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.widgets import Static

from tplocal.app.render.field_names import field_pieces
from tplocal.app.tui.setup.outcome import MUTED, Outcome
from tplocal.core.errors import Problem
from tplocal.core.settings import as_flags
from tplocal.core.text.printable import printable

_INDENT_CELLS = 2
# The most serious first.
_COLOURS = {"error": "$text-error", "warning": "$text-warning", "info": MUTED}


def _sentence(text: str) -> Content:
    pieces = field_pieces(printable(text))
    return Content.assemble(*((piece, "$text-accent") if is_field else piece for piece, is_field in pieces))


def _by_severity(outcome: Outcome) -> list[Problem]:
    return sorted(outcome.problems, key=lambda problem: list(_COLOURS).index(problem.severity))


def _problem(problem: Problem) -> Content:
    label = (f"{problem.label} ", f"bold {_COLOURS[problem.severity]}")
    return Content.assemble(label, _sentence(f"{problem.message} {problem.remedy}".strip()))


def _offer(outcome: Outcome) -> list[Content]:
    if not outcome.fix:
        return []
    return [Content.assemble((" F6 ", "bold reverse"), " sets ", _sentence(as_flags(outcome.fix)))]


def headline(outcome: Outcome) -> Content:
    """For a single line: the remedy on offer and the most serious problem, or else the first remark."""
    parts = [*_offer(outcome), *map(_problem, _by_severity(outcome)[:1])]
    parts = parts or [_remark(name, text).stylize(MUTED) for name, text in outcome.remarks[:1]]
    return Content("  ").join(parts).split()[0]


def _remark(name: str, text: str) -> Content:
    return Content.assemble((f"{name}: ", f"bold {MUTED}"), _sentence(text))


def _wrapped(paragraphs: Sequence[Content], width: int) -> list[Content]:
    lines = []
    for paragraph in paragraphs:
        first, *others = paragraph.wrap(max(1, width - _INDENT_CELLS))
        lines += [first, *(line.pad_left(_INDENT_CELLS) for line in others)]
    return [line.rstrip() for line in lines]


class _Paragraphs(Static):
    """With a hanging indent, so that their headings stand out."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._wrapped = cache(partial(_wrapped, ()))

    def show(self, paragraphs: Sequence[Content]) -> None:
        self._wrapped = cache(partial(_wrapped, paragraphs))
        self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._wrapped(width))

    def render(self) -> Content:
        return Content("\n").join(self._wrapped(self.size.width))


class Notes(VerticalScroll):
    def __init__(self) -> None:
        super().__init__(id="notes", classes="panel pane")
        self._problems = _Paragraphs(id="problems")
        self._remarks = _Paragraphs(id="remarks")
        self._whole = Static(id="whole")
        self._whole_in_columns = Static(id="whole-in-columns")

    def compose(self) -> ComposeResult:
        yield from (self._problems, self._remarks, self._whole, self._whole_in_columns)

    def show(self, outcome: Outcome) -> None:
        self._problems.show([*_offer(outcome), *map(_problem, _by_severity(outcome))])
        self._problems.display = bool(outcome.problems)
        self._remarks.show([_remark(name, text) for name, text in outcome.remarks])
        self._whole.update(outcome.whole)
        self._whole_in_columns.update(outcome.whole_in_columns)
        if outcome.state == "pending":
            self.scroll_home(animate=False)

"""Which of the setup's panes are open. It sets the screen's classes, and setup.tcss does the layout."""

from textual.content import Content
from textual.widget import Widget

from tplocal.app.tui.page import Page
from tplocal.app.tui.setup.cards import MANY_CARDS
from tplocal.app.tui.setup.outcome import MUTED

# What the large verdict, a list of a few models and the frame take, beside a row for each card.
_ROWS_BESIDE_CARDS = 20
# Each column of the whole plan needs 80.
_CELLS_FOR_TWO_COLUMNS = 170
# In the order of Tab. On a small terminal one is open at a time, and its title names them all.
_PANES = {"models": "Models", "plans": "Alternatives", "notes": "Notes", "settings": "Settings"}


class Panes:
    def __init__(self, page: Page, *panes: Widget) -> None:
        self.current = "models"
        self.num_cards = 0
        self.num_problems = 0
        self._page = page
        self._panes = {str(pane.id): pane for pane in panes}

    def arrange(self) -> None:
        page = self._page
        is_roomy = page.has_class("-wide", "-tall")
        classes = {f"-{name}": not is_roomy and name == self.current for name in _PANES}
        classes["-roomy"] = is_roomy
        classes["-two-columns"] = is_roomy and page.app.size.width >= _CELLS_FOR_TWO_COLUMNS
        classes["-many-cards"] = self.num_cards > MANY_CARDS
        classes["-crowded"] = not is_roomy and page.app.size.height < _ROWS_BESIDE_CARDS + self.num_cards
        page.update_classes(classes)
        labels = _PANES | ({"notes": f"Notes ({self.num_problems})"} if self.num_problems else {})
        if page.has_class("-details"):
            labels["notes"] = "The whole plan · Esc goes back"
        for name, pane in self._panes.items():
            tabs = (_tab(each, label, is_open=each == name) for each, label in labels.items())
            title = Content(labels[name]) if is_roomy or page.has_class("-details") else Content(" ").join(tabs)
            if title.markup != pane.border_title:  # even the same title would repaint the whole pane
                pane.border_title = title

    def follow_focus(self, focused: Widget) -> str | None:
        """Opens the pane that holds the focus, if one does, and names it."""
        name = next((name for name, pane in self._panes.items() if pane in focused.ancestors_with_self), None)
        if name and name != self.current:
            self.current = name
            self.arrange()
        return name

    def open(self, name: str) -> None:
        if name != "notes":
            self._page.remove_class("-details")
        inside = self._panes[name].walk_children(Widget, with_self=True)
        self._page.set_focus(next((each for each in inside if each.focusable), None))
        self.arrange()


def _tab(name: str, label: str, *, is_open: bool) -> Content:
    if is_open:
        return Content.styled(f" {label} ", "bold reverse")
    return Content.from_markup(f"[not bold {MUTED} @click=screen.open('{name}')] {label} [/]")

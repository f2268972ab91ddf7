"""What the setup and run screens share. The footer, the help and the palette all come from their bindings."""

from collections.abc import Iterator
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.dom import DOMNode
from textual.events import Resize
from textual.geometry import Size
from textual.screen import Screen

from tplocal.core.errors import TplocalError
from tplocal.core.text.printable import printable

WIDE_CELLS, _TALL_ROWS = 116, 34
# The layout is made for 80 by 24, but a little less, as in tmux with its status line, is no reason to complain.
_FEWEST_CELLS, _FEWEST_ROWS = 60, 16


def command(key: str, action: str, label: str, explanation: str) -> Binding:
    """Without a label it stays out of the footer. It comes before the editing keys of any text box."""
    return Binding(key, action, label, show=bool(label), tooltip=explanation, priority=True)


class Page(Screen[None]):
    BORDER_TITLE = "Too small: enlarge to 80 by 24"  # only a cramped page has a border
    INTRODUCTION: ClassVar[str] = ""
    PLAIN_KEYS: ClassVar[dict[str, str]] = {}  # keys of the widgets, for the help
    BINDINGS: ClassVar[list[BindingType]] = [
        command("f1", "app.help", "Help", "Show the help"),
        command("f9", "app.switch_theme", "", "Switch between light and dark"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._fit(self.app.size)  # before the widgets exist, which saves styling them twice

    def on_resize(self, event: Resize) -> None:
        self._fit(event.size)

    def _fit(self, size: Size) -> None:
        wide, tall = size.width >= WIDE_CELLS, size.height >= _TALL_ROWS
        cramped = size.width < _FEWEST_CELLS or size.height < _FEWEST_ROWS
        classes = {"-wide": wide, "-narrow": not wide, "-tall": tall, "-short": not tall, "-cramped": cramped}
        self.update_classes(classes, animate=False)

    def commands(self) -> Iterator[tuple[DOMNode, Binding]]:
        for owner in (self, *self.query(".has-commands")):
            for _, binding in owner._bindings:
                if binding.tooltip:
                    yield owner, binding

    def tell(self, text: str) -> None:
        self.notify(printable(text), markup=False)

    def complain(self, error: TplocalError) -> None:
        self.notify(printable(str(error)), severity="error", timeout=10, markup=False)

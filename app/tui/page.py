"""What the setup and run screens share: their base class, and their messages to the application."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, cast

from textual import events
from textual.binding import Binding, BindingType
from textual.dom import DOMNode
from textual.message import Message
from textual.screen import Screen

from tplocal.core.errors import TplocalError
from tplocal.core.settings import Settings
from tplocal.core.text.printable import printable

WIDE_CELLS = 116


def command(key: str, action: str, label: str, explanation: str) -> Binding:
    """Without a label it stays out of the footer. It comes before the editing keys of any text box."""
    return Binding(key, action, label, show=bool(label), tooltip=explanation, priority=True)


def bindings_of(kind: type[DOMNode]) -> list[Binding]:
    """With the inherited ones. As in Textual, a subclass's binding takes the key from its base's."""
    declared = (vars(base).get("BINDINGS", ()) for base in reversed(kind.__mro__))
    return list({binding.key: binding for each in declared for binding in Binding.make_bindings(each)}.values())


class LatestSizeOnly:
    """For every screen, before its Textual base.

    Textual answers each new size with another event, so two that are queued together would alternate for ever.
    """

    def on_resize(self, event: events.Resize) -> None:
        if event.size != cast(DOMNode, self).app.size:
            event.prevent_default()


class Page(LatestSizeOnly, Screen[None]):
    """A full screen. The footer, the help and the command palette all come from its bindings."""

    BORDER_TITLE = "Too small: enlarge to 80 by 24"  # only a cramped page has a border
    # The layout is made for 80 by 24, but a little less, as in tmux with its status line, is not yet cramped.
    HORIZONTAL_BREAKPOINTS = [(0, "-cramped"), (60, "-narrow"), (WIDE_CELLS, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-cramped"), (16, "-short"), (34, "-tall")]  # noqa: RUF012
    INTRODUCTION: ClassVar[str] = ""
    PALETTE: ClassVar[dict[str, str]] = {}  # actions without a key, and what they do; a panel may have one too
    PLAIN_KEYS: ClassVar[dict[str, str]] = {}  # keys of the widgets, for the help
    BINDINGS: ClassVar[list[BindingType]] = [
        command("f1", "app.help", "Help", "Show the help"),
        command("f2", "app.setup", "Setup", "Go to the setup, to add or switch a model"),
        command("f3", "app.running", "Running", "Go to the running model and the chat"),
        command("f9", "app.switch_theme", "", "Switch between light and dark"),
        command("ctrl+s", "app.save_profile", "", "Save the model and its settings as a profile"),
    ]

    def __init__(self) -> None:
        super().__init__()
        # Textual applies breakpoints after its first layout, which would flash the narrow one on a wide terminal.
        width, height = self.app.size
        for cells, breakpoints in ((width, self.HORIZONTAL_BREAKPOINTS), (height, self.VERTICAL_BREAKPOINTS)):
            self.add_class(max(each for each in breakpoints or () if each[0] <= cells)[1])

    @property
    def is_current(self) -> bool:
        """Textual takes any screen just below the top one for visible, and repaints the top one for its changes."""
        return super().is_current and (self.is_active or not isinstance(self.app.screen, Page))

    def commands(self) -> Iterator[tuple[DOMNode, Binding]]:
        taken = set()
        for owner in (self, *self.query(".has-commands"), self.app):
            for binding in bindings_of(type(owner)):
                if binding.tooltip and binding.key not in taken:
                    taken.add(binding.key)
                    yield owner, binding
            for action, explanation in getattr(owner, "PALETTE", {}).items():
                yield owner, Binding("", action, tooltip=explanation)

    def show_notice(self, text: str) -> None:
        self.notify(printable(text), markup=False)

    def show_error(self, error: TplocalError) -> None:
        self.notify(printable(str(error)), severity="error", timeout=10, markup=False)


@dataclass
class StartLaunch(Message):
    settings: Settings


class ShowSetup(Message):
    pass


class ShowRun(Message):
    pass

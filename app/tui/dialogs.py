"""Modal dialogs."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from rich.text import Text
from textual import on, work
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.command import CommandPalette
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Input, OptionList, Static

from tplocal.app.render.rich_text import plain
from tplocal.app.tui.event_loop import in_background
from tplocal.app.tui.page import LatestSizeOnly
from tplocal.app.tui.widgets import LiteralInput, titled
from tplocal.core.errors import TplocalError

T = TypeVar("T")


class Dialog(LatestSizeOnly, ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", show=False, priority=True)]
    _answered = False

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        """Two keys in one burst may both answer, and the second would close the screen below."""
        if self._answered:
            return AwaitComplete()
        self._answered = True
        return super().dismiss(result)

    def show_error(self, text: str) -> None:
        self.query_one(".error", Static).update(plain(text))


class SearchPalette(LatestSizeOnly, CommandPalette):
    """Of commands, or of themes."""


class Confirm(Dialog[bool]):
    AUTO_FOCUS = "#no"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", show=False, priority=True),
        Binding("n", "dismiss(False)", show=False, priority=True),
        Binding("left,right", "app.focus_next", show=False),
    ]

    def __init__(self, question: str, verb: str) -> None:
        super().__init__()
        self._question = question
        self._verb = verb

    def compose(self) -> ComposeResult:
        with titled(Vertical(classes="dialog"), self._verb, "Y confirms · Esc cancels"):
            yield Static(plain(self._question))
            with Horizontal(classes="buttons"):
                yield Button(self._verb, "error", id="yes", compact=True)
                yield Button("Cancel", id="no", compact=True)

    @on(Button.Pressed)
    def _answer(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Ask(Dialog[str]):
    """A question with several answers, as buttons. It gives the chosen one's label; the first has the focus."""

    # With priority, since keys of one burst come before any button has the focus.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", show=False, priority=True),
        Binding("right", "move(1)", show=False, priority=True),
        Binding("enter", "answer", show=False, priority=True),
    ]

    def __init__(self, title: str, question: str, *answers: str) -> None:
        super().__init__(name=title.lower())
        self._title = title
        self._question = question
        self._buttons = [Button(each, name=each, compact=True) for each in answers] + [Button("Cancel", compact=True)]
        self._chosen = 0

    def compose(self) -> ComposeResult:
        with titled(Vertical(classes="dialog"), self._title, "←→ choose · Enter confirms · Esc cancels"):
            yield Static(plain(self._question))
            yield Horizontal(*self._buttons, classes="buttons")

    def on_mount(self) -> None:
        self.action_move(0)

    def action_move(self, step: int) -> None:
        if isinstance(self.focused, Button):  # Tab moves it too
            self._chosen = self._buttons.index(self.focused)
        self._chosen = (self._chosen + step) % len(self._buttons)
        if self._buttons[self._chosen].is_mounted:
            self.set_focus(self._buttons[self._chosen])

    def action_answer(self) -> None:
        self.action_move(0)
        self.dismiss(self._buttons[self._chosen].name)

    @on(Button.Pressed)
    def _pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.name)


class AskName(Dialog[str]):
    def __init__(self, title: str, explanation: str, value: str, check: Callable[[str], object]) -> None:
        """`check` raises to refuse a name."""
        super().__init__()
        self._title = title
        self._explanation = explanation
        self._value = value
        self._check = check

    def compose(self) -> ComposeResult:
        with titled(Vertical(classes="dialog"), self._title, "Enter saves · Esc cancels"):
            yield Static(plain(self._explanation))
            yield LiteralInput(self._value, classes="panel")
            yield Static(classes="error")

    @on(Input.Submitted)
    def _submit(self, event: Input.Submitted) -> None:
        try:
            self._check(event.value.strip())
            self.dismiss(event.value.strip())
        except TplocalError as error:
            self.show_error(str(error))


class Choose(Dialog[T]):
    def __init__(self, title: str, load: Callable[[], list[tuple[T, str, str]]]) -> None:
        """`load` gives each choice with its name and a remark, and runs off the event loop."""
        super().__init__()
        self._title = title
        self._load = load
        self._choices: list[tuple[T, str, str]] = []

    def compose(self) -> ComposeResult:
        yield titled(Vertical(OptionList(classes="rows"), classes="dialog"), self._title, "Enter chooses · Esc closes")

    @work
    async def on_mount(self) -> None:
        self._choices = await in_background(self._load)
        rows = self.query_one(OptionList)
        cells = max((len(name) for _, name, _ in self._choices), default=0)
        rows.set_options(
            Text.assemble(plain(name.ljust(cells), "bold"), "  ", plain(remark, "dim"))
            for _, name, remark in self._choices
        )
        rows.highlighted = 0

    @on(OptionList.OptionSelected)
    def _chosen(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[event.option_index][0])

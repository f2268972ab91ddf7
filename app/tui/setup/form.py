"""The settings form: the everyday options, and the others in folded groups, with a hint for the focused one."""

from collections.abc import Iterator, Mapping
from typing import get_args

from textual import on
from textual.app import ComposeResult
from textual.containers import Grid, Vertical, VerticalScroll
from textual.content import Content
from textual.events import DescendantFocus
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Collapsible, Input, Label, Select, Static

from tplocal.app.render.field_names import field_name
from tplocal.app.tui.setup.outcome import MUTED
from tplocal.app.tui.widgets import LiteralInput
from tplocal.core.option_spec import FormField, FormGroup, OptionSpec
from tplocal.core.settings import OPTIONS
from tplocal.core.text.printable import printable

_RESTING_HINT = "These can all stay as they are."
_IN_OTHER_PANELS = ("model", "gpus")
_FIELDS = {name: option.form for name, option in OPTIONS.items() if option.form}
# Within a group, in the order of declaration.
_GROUPS = {group: [name for name, field in _FIELDS.items() if field.group == group] for group in get_args(FormGroup)}
_EVERYDAY, *_FOLDED = _GROUPS


def _placeholder(option: OptionSpec, field: FormField) -> str:
    if field.placeholder:
        return field.placeholder
    if option.default is None:
        return "auto"
    return "no" if option.default is False else option.as_text(option.default)


def _menu(option: OptionSpec) -> list[tuple[str, str]]:
    """Labels and values of the choices other than the default. Empty for an option that takes free text."""
    if option.metavar is None:
        return [("yes", option.as_text(True))]
    return [(word, word) for word in option.choices if option.read(word) != option.default]


class SettingsForm(Vertical):
    """A group's controls are made when it is first unfolded."""

    class Changed(Message):
        pass

    def __init__(self) -> None:
        super().__init__(id="settings", classes="panel pane")
        self._filled: Mapping[str, str] = {}
        self._controls: dict[str, Input | Select[str]] = {}
        self._folds: dict[str, Collapsible] = {}
        self._hint = Static(_RESTING_HINT, id="hint")

    def compose(self) -> ComposeResult:
        with VerticalScroll(can_focus=False):
            yield Grid(*self._fields(_EVERYDAY))
            for group in _FOLDED:
                self._folds[group] = Collapsible(Grid(), name=group, collapsed_symbol="▸", expanded_symbol="▾")
                yield self._folds[group]
        yield self._hint

    def _fields(self, group: str) -> Iterator[Widget]:
        for name in _GROUPS[group]:
            self._controls[name] = self._control(OPTIONS[name], _FIELDS[name])
            yield from (Label(field_name(name)), self._controls[name])

    def _control(self, option: OptionSpec, field: FormField) -> Input | Select[str]:
        """In either kind of control, the empty string stands for the default."""
        value = self._shown(option.name)
        placeholder = _placeholder(option, field)
        if menu := _menu(option):
            return Select([(placeholder, ""), *menu], allow_blank=False, value=value, id=option.name, compact=True)
        return LiteralInput(value, placeholder=placeholder, password=option.secret, id=option.name, compact=True)

    @on(Collapsible.Expanded)
    @on(Collapsible.Collapsed)
    def _make_room(self) -> None:
        self.set_class(not all(fold.collapsed for fold in self._folds.values()), "-unfolded")

    @on(Collapsible.Expanded)
    async def _unfold(self, event: Collapsible.Expanded) -> None:
        grid = event.collapsible.query_one(Grid)
        if grid.is_attached and not grid.children:  # nothing is attached once the app quits
            await grid.mount_all(self._fields(str(event.collapsible.name)))
            self.call_after_refresh(event.collapsible.scroll_visible, animate=False)

    def _mounted_controls(self) -> dict[str, Input | Select[str]]:
        return {name: control for name, control in self._controls.items() if control.is_mounted}

    def fill(self, options: Mapping[str, str]) -> None:
        self._filled = options
        for name, control in self._mounted_controls().items():
            control.value = self._shown(name)
        self._title_folds()

    def _shown(self, name: str) -> str:
        return printable(self._filled.get(name, "")).replace("\n", " ")

    def on_mount(self) -> None:
        # The form is mounted after the first paint, so a `fill` may have come between `compose` and now.
        self.call_later(lambda: self.fill(self._filled))

    def options(self) -> dict[str, str]:
        """The options that are not at their defaults, as typed. An unedited value keeps its line breaks."""
        controls = self._mounted_controls()
        shown = {name: str(controls[name].value) if name in controls else self._shown(name) for name in _FIELDS}
        # An option without a field passes through, so that a profile that is saved again keeps it.
        options = {name: text for name, text in self._filled.items() if name not in (*_FIELDS, *_IN_OTHER_PANELS)}
        for name, text in shown.items():
            if text.strip():
                options[name] = self._filled[name] if text == self._shown(name) else text.strip()
        return options

    def _title_folds(self) -> None:
        """A fold hides no value that is set. Otherwise it names what it holds. Set fields stand out in the same way."""
        options = self.options()
        for name, control in self._mounted_controls().items():
            if control.has_class("-set") != (name in options):
                control.toggle_class("-set")
        for group, fold in self._folds.items():
            given = [_setting(name, options[name]) for name in _GROUPS[group] if name in options]
            held = ", ".join(given or map(field_name, _GROUPS[group]))
            title = Content.assemble(f"{group:<13}", (held, "bold $text-accent" if given else MUTED))
            fold.title = title  # type: ignore[assignment]  # a string would be read as markup

    @on(Input.Changed)
    @on(Select.Changed)
    def _edited(self, event: Message) -> None:
        event.stop()
        self._title_folds()
        self.post_message(self.Changed())

    def on_descendant_focus(self, event: DescendantFocus) -> None:
        # An open menu has the focus inside its field.
        field = next((_FIELDS[each.id] for each in event.widget.ancestors_with_self if each.id in _FIELDS), None)
        self._hint.update(Content(field.hint if field else "Enter or a click unfolds a group."))


def _setting(name: str, value: str) -> str:
    option = OPTIONS[name]
    if option.secret or option.metavar is None:
        return field_name(name)
    return f"{field_name(name)} {' '.join(printable(value).split())}"

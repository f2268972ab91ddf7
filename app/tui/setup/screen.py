"""Pick cards and a model, and watch the verdict follow."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.content import Content
from textual.widgets import Button, Footer, Input, Static

from tplocal.app.render.field_names import with_field_names
from tplocal.app.tui.event_loop import in_background
from tplocal.app.tui.page import Page, ShowRun, StartLaunch, command
from tplocal.app.tui.setup.alternatives import Alternatives
from tplocal.app.tui.setup.cards import Cards
from tplocal.app.tui.setup.form import SettingsForm
from tplocal.app.tui.setup.library_actions import Library
from tplocal.app.tui.setup.model_picker import ModelPicker
from tplocal.app.tui.setup.notes import Notes
from tplocal.app.tui.setup.outcome import Outcome
from tplocal.app.tui.setup.panes import Panes
from tplocal.app.tui.setup.planning import Planned, Planner, Unfolded, Weighed
from tplocal.app.tui.setup.repaints import Repaints
from tplocal.app.tui.setup.selection import Selection
from tplocal.app.tui.setup.verdict import Verdict
from tplocal.core.errors import Fix, InputError, MachineError, TplocalError
from tplocal.core.hardware.machine import Machine
from tplocal.core.settings import Settings, parse_settings, with_fix
from tplocal.core.text.printable import printable
from tplocal.core.units import MIB

_DISCOVERY_SECONDS = 2.0
# Free memory flickers. Smaller changes than this leave the plan as it is.
_NOTICEABLE_BYTES = 128 * MIB


class SetupScreen(Page):
    AUTO_FOCUS = "#model"
    INTRODUCTION = (
        "Choose a model and press Enter. The verdict says beforehand whether it fits, with how much context (the "
        "length of a conversation, in tokens), and how fast it should write answers and read prompts. Nothing large "
        "is downloaded until you launch or ask for it. ★ marks a profile, and ● a model on this machine.\n\n"
        "A model can be split over several cards, any number of them. Each card's part is run by a process called a "
        "rank. Ranks can share every layer (TP), or take the layers in turn (stages: L1-16), and replicas (R0, R1) are "
        "whole copies. tplocal weighs these on the ticked cards, and the notes say why it chose one."
    )
    PLAIN_KEYS: ClassVar[dict[str, str]] = {
        "tab, shift+tab": "Go to the next or the previous panel or field",
        "up, down": "Choose a model, a card or an alternative",
        "left, right": "Sort the models by another column",
        "space": "Tick a card, or take a profile's settings over",
        "delete": "Delete the highlighted model or profile",
        "escape": "Go back to the search box",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        command("ctrl+l", "launch", "", "Launch the model (Enter does too)"),
        command("f5", "details", "Details", "Show the whole plan, or go back"),
        command("f6", "fix", "", "Apply the remedy that the plan offers"),
        command("ctrl+t", "settings", "Settings", "Go to the settings, or back to the models"),
        command("ctrl+s", "app.save_profile", "Save profile", "Save the model and its settings as a profile"),
        command("ctrl+d", "download", "", "Download the model in the background, or cancel that"),
        command("ctrl+g", "machine", "", "Plan for another machine"),
        Binding("escape", "open('models')", show=False),
    ]

    def __init__(self, settings: Settings, other_machine: Machine | None, discover: Callable[[], Machine]) -> None:
        super().__init__()
        self.has_launched = False
        self._first_settings = settings
        self._other_machine = other_machine
        self._discover = discover
        self._machine: Machine | None = None  # as the plan has it
        self._plan_is_old = False  # a launch may have downloaded the model, or given back memory
        self._planned: dict[str, str] = {}
        self._profile: str | None = None  # the name to offer for saving
        self._shows_pending = False
        self._verdict = Verdict()
        self._cards = Cards()
        self._alternatives = Alternatives()
        self._notes = Notes()
        self._form = SettingsForm()
        self._repaints = Repaints(self)
        self._picker = ModelPicker(self._repaints)
        self._planner = Planner(self, lambda: self._picker.listing.known)
        self._selection = Selection(self._picker, self._cards, self._form)
        self._panes = Panes(self, self._picker, self._alternatives, self._notes, self._form)
        self._library = Library(self, self._show_downloads, self._library_changed)

    def compose(self) -> ComposeResult:
        with Horizontal(id="top"):
            yield Static(id="title")
            yield Button("Launch", "primary", id="launch", compact=True)
        with Container(id="body"):
            with Container(id="upper"):
                yield Vertical(self._verdict, self._cards, id="main")
                yield Vertical(id="side")
            yield self._picker

    async def complete(self) -> None:
        """What can wait until after the first paint."""
        if not self.is_attached:  # the app is already quitting
            return
        main, side = self.query_one("#main"), self.query_one("#side")
        await asyncio.gather(self.mount(Footer()), main.mount(self._alternatives), side.mount(self._notes, self._form))
        self._resume()
        self.refresh_bindings()

    def on_mount(self) -> None:
        self.query_one("#launch").can_focus = False  # Enter and Ctrl+L launch, so Tab passes it by
        self.fill(self._first_settings)
        self._update_title()
        self._panes.arrange()

    def on_unmount(self) -> None:
        self._library.stop_downloads()

    def on_resize(self, event: events.Resize) -> None:
        self.call_after_refresh(self._panes.arrange)

    def _update_title(self) -> None:
        other = self._other_machine
        purpose = " to add or to switch to," if self.has_launched else ""
        about = f"Planning for {other.name}" if other else f"Choose a model{purpose} and press Enter"
        # A search may hide a download's row.
        about = " · ".join(f"{share} {model}" for model, share in self._library.progress.items()) or about
        title = Content.assemble(("tplocal  ", "bold $text-accent"), printable(about))
        self.query_one("#title", Static).update(title, layout=False)
        self.query_one("#launch").display = other is None

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if self._panes.follow_focus(event.widget) == "plans":
            self._planner.wants_releases.set()
        else:
            self._planner.wants_releases.clear()

    def action_open(self, name: str) -> None:
        self._panes.open(name)

    def action_settings(self) -> None:
        self.action_open("settings" if self._form.is_mounted and not self._form.has_focus_within else "models")

    def action_details(self) -> None:
        if self._notes.is_mounted:
            self.toggle_class("-details")
            self.action_open("notes" if self.has_class("-details") else "models")

    def fill(self, settings: Settings) -> None:
        self._selection.fill(settings)
        self._changed()

    def on_screen_resume(self) -> None:
        if self._form.is_mounted:  # otherwise `complete` is still to come
            self._resume()

    def _resume(self) -> None:
        if self._plan_is_old:
            self._plan_is_old = False
            self._planner.forget()
            self._machine = None
        self._update_title()
        self._picker.scan()
        self._poll_machine()

    @work(exclusive=True, group="discover")
    async def _poll_machine(self) -> None:
        while self.is_current:
            try:
                machine = self._other_machine or await in_background(self._discover)
            except MachineError as error:
                self._planner.refuse(self._picker.item.label, error)
                return
            self._cards.show_machine(machine)
            if self._machine is None or _differs(machine, self._machine):
                self._machine = machine
                self._panes.num_cards = len(machine.gpus)
                self._panes.arrange()
                self._changed()
            await asyncio.sleep(_DISCOVERY_SECONDS)

    def action_adopt_profile(self) -> None:
        if name := self._selection.adopt_profile():
            self._profile = name
            self.show_notice(f"The settings of {name} now stay when you choose another model.")

    @on(Cards.Changed)
    @on(ModelPicker.Changed)
    @on(SettingsForm.Changed)
    def _changed(self) -> None:
        item = self._picker.item
        if self._machine is None or not item.key:
            return
        self._planned = self._selection.options()
        try:
            self._planner.follow(self._machine, self._selection.settings(self._machine), item.entry)
        except InputError as error:
            self._planner.refuse(item.label, error)
        with suppress(InputError):
            self._picker.check_fit_for(self._machine, self._selection.settings_for_the_list())

    @on(Planned)
    def _show_plan(self, event: Planned) -> None:
        was_pending, self._shows_pending = self._shows_pending, event.outcome.state == "pending"
        if not (was_pending and self._shows_pending):
            self._repaints.add(self._cards, partial(self._cards.show_plan, event.outcome))
            self._repaints.add(self._notes, partial(self._show_notes, event.outcome))
        # It names the model, so it comes last: no panel then shows another model's plan under that name.
        self._repaints.add(self._verdict, partial(self._verdict.show, event.outcome))

    def _show_notes(self, outcome: Outcome) -> None:
        self._notes.show(outcome)
        self._panes.num_problems = len(outcome.problems)
        self._panes.arrange()

    @on(Weighed)
    def _show_alternatives(self, event: Weighed) -> None:
        self._repaints.add(self._alternatives, partial(self._alternatives.show, event.choices))

    @on(Unfolded)
    def _unfold(self, event: Unfolded) -> None:
        self._picker.unfold(event.model, event.entries)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "fix" or bool(self._planner.outcome.fix)

    def show_error(self, error: TplocalError) -> None:
        super().show_error(TplocalError(with_field_names(str(error))))

    @on(Input.Submitted)
    @on(Button.Pressed, "#launch")
    @work(exclusive=True, group="launch")
    async def action_launch(self) -> None:
        # A launch stops the model that runs, so a slip of the keys must show in the plan first.
        chosen = self._selection.options()
        while self.has_launched and (self._machine is None or self._planner.pending or self._planned != chosen):
            await asyncio.sleep(0.05)
            if self._selection.options() != chosen or not self.is_current:
                return
        try:
            if self._other_machine:
                raise InputError(f"This plan is for {self._other_machine.name}.", "Ctrl+G goes back to this machine.")
            if self._planned == chosen and (obstacle := self._planner.outcome.obstacle):
                raise MachineError.from_problem(obstacle)
            self.post_message(StartLaunch(self._selection.settings(self._machine)))
            self._plan_is_old = True
        except TplocalError as error:
            self.show_error(error)

    def action_back(self) -> None:
        self._plan_is_old = True
        self.post_message(ShowRun())

    def action_fix(self) -> None:
        self._apply(self._planner.outcome.fix)

    @on(Alternatives.Applied)
    def _apply_alternative(self, event: Alternatives.Applied) -> None:
        self._apply(event.fix)

    def _apply(self, fix: Fix) -> None:
        try:
            self.fill(with_fix(parse_settings(self._selection.options()), fix))
        except InputError as error:
            self.show_error(error)

    def _library_changed(self) -> None:
        self._planner.forget()
        self._picker.scan()
        self._changed()

    def _show_downloads(self) -> None:
        self._picker.show_downloads(self._library.progress)
        self._update_title()

    @work(group="download")
    async def action_download(self) -> None:
        await self._library.toggle_download(self._selection.options())

    @work(group="delete")
    async def action_delete(self) -> None:
        await self._library.delete(self._picker.item)

    @work(exclusive=True, group="dialog")
    async def action_save_profile(self) -> None:
        from tplocal.app.tui.setup.profile_dialogs import save_as_profile

        try:
            options = self._selection.options()
            parse_settings(options)  # a bad value is refused before the name is asked for
            machine = self._machine or self._other_machine or await in_background(self._discover)
            offer = self._picker.item.profile_name or self._profile
            self._profile = await save_as_profile(self, options, machine, offer) or self._profile
            self._picker.scan()
        except TplocalError as error:
            self.show_error(error)

    @work(exclusive=True, group="dialog")
    async def action_machine(self) -> None:
        from tplocal.app.tui.setup.profile_dialogs import choose_machine

        if (machine := await choose_machine(self, self._other_machine)) is not self._other_machine:
            self._other_machine = machine
            self._machine = None
            self._cards.option = "all"
            self._update_title()
            self._poll_machine()


def _differs(now: Machine, before: Machine) -> bool:
    if [gpu.uuid for gpu in now.gpus] != [gpu.uuid for gpu in before.gpus]:
        return True
    changes = [abs(new.free_bytes - old.free_bytes) for new, old in zip(now.gpus, before.gpus, strict=True)]
    return max(changes, default=0) > _NOTICEABLE_BYTES or abs(now.ram_bytes / max(1, before.ram_bytes) - 1) > 0.05

"""Pick cards and a model, and watch the plan follow."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar

import msgspec
from rich.console import RenderableType
from rich.text import Text
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical, VerticalScroll
from textual.message import Message
from textual.screen import Screen
from textual.suggester import SuggestFromList
from textual.widgets import Button, Footer, Input, Label, SelectionList, Static

from tplocal.app.plan_view import plain, plan_view, problem_view
from tplocal.app.tui.background import in_background
from tplocal.app.wording import device_name
from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.hub_cache import cached_models
from tplocal.core.checkpoint.resolve import EXAMPLE_MODEL, resolve
from tplocal.core.errors import InputError, Problem, TplocalError
from tplocal.core.hardware.discovery import discover
from tplocal.core.hardware.machine import Machine
from tplocal.core.plan.cards import pick_gpus
from tplocal.core.plan.plan import Plan
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import Settings, parse_settings
from tplocal.core.units import format_bytes

_FIELDS = {"tp": "Ranks", "context": "Context", "dtype": "Dtype"}
# Long enough that a hub id is not looked up at every key.
_TYPING_SECONDS = 0.4


class SetupScreen(Screen[None]):
    AUTO_FOCUS = "#model"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+l", "launch", "Launch", priority=True)]

    @dataclass
    class Launch(Message):
        settings: Settings

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._initial = settings
        self._machine: Machine | None = None
        self._ticked_at_first: set[str] | None = None  # None if --gpus named a card that is not here
        self._checkpoint: Checkpoint | None = None
        self.plan: Plan | None = None

    def compose(self) -> ComposeResult:
        with Container(id="body"):
            with Vertical(id="form"):
                yield Input(self._initial.model, placeholder="a hub id or a folder", id="model", classes="panel")
                yield SelectionList[str](id="gpus", classes="panel")
                with Horizontal(id="settings", classes="panel"):
                    for name, label in _FIELDS.items():
                        yield Label(label)
                        yield Input(str(getattr(self._initial, name) or ""), placeholder="auto", id=name, compact=True)
                    yield Button("Launch", variant="primary", id="launch", compact=True)
            with VerticalScroll(id="plan-panel", classes="panel"):
                yield Static(id="plan")
        yield Footer()

    def on_mount(self) -> None:
        for name, title in {"model": "Model", "gpus": "GPUs", "settings": "Settings", "plan-panel": "Plan"}.items():
            self.query_one(f"#{name}").border_title = title

    @work(exclusive=True, group="machine")
    async def on_screen_resume(self) -> None:
        """Free memory and the cache may have changed since the screen was last shown."""
        cards = self.query_one("#gpus", SelectionList)
        machine, models = await in_background(lambda: (discover(), cached_models()))
        self.query_one("#model", Input).suggester = SuggestFromList([*models, EXAMPLE_MODEL], case_sensitive=False)
        if self._machine is None:
            try:
                self._ticked_at_first = {gpu.uuid for gpu in pick_gpus(machine, self._initial)}
            except InputError as error:
                self.notify(error.message, severity="warning", markup=False)
        ticked = set(cards.selected) if self._machine else self._ticked_at_first or set()
        self._machine, self._checkpoint = machine, None
        cards.clear_options()
        for gpu in machine.gpus:
            label = plain(f"{device_name(gpu)}, {format_bytes(gpu.free_bytes)} free")
            cards.add_option((label, gpu.uuid, gpu.uuid in ticked))
        cards.display = bool(machine.gpus)
        cards.border_subtitle = "Space ticks; with none, the CPU"
        self._replan()

    def _settings(self) -> Settings:
        typed = {name: self.query_one(f"#{name}", Input).value.strip() or None for name in ("model", *_FIELDS)}
        ticked = set(self.query_one("#gpus", SelectionList).selected)
        if self._machine and ticked != self._ticked_at_first:
            typed["gpus"] = ",".join(gpu.uuid for gpu in self._machine.gpus if gpu.uuid in ticked) or "cpu"
        parsed = parse_settings(typed)
        return msgspec.structs.replace(self._initial, **{name: getattr(parsed, name) for name in typed})

    @on(Input.Changed)
    @on(SelectionList.SelectedChanged)
    def _changed(self) -> None:
        self._replan()

    @work(exclusive=True, group="plan")
    async def _replan(self) -> None:
        self.plan, machine = None, self._machine
        if machine is None:
            return None
        try:
            settings = self._settings()
            if not settings.model:
                return self._show(_welcome(machine))
            if self._checkpoint is None or self._checkpoint.name != settings.model:
                self._show(plain(f"Looking for {settings.model}", "dim"))
                await asyncio.sleep(_TYPING_SECONDS)
                self._checkpoint = await in_background(lambda: resolve(settings.model))
            checkpoint = self._checkpoint
            self.plan = await in_background(lambda: make_plan(checkpoint, machine, settings))
            self._show(plan_view(self.plan))
        except TplocalError as error:
            self._show(problem_view(Problem(error.code, "error", error.message, error.remedy)))

    def _show(self, content: RenderableType) -> None:
        self.query_one("#plan", Static).update(content)

    @on(Input.Submitted)
    @on(Button.Pressed, "#launch")
    def action_launch(self) -> None:
        try:
            settings = self._settings()
        except InputError as error:
            return self.notify(str(error), severity="error", markup=False)
        if not settings.model:
            self.query_one("#model", Input).value = EXAMPLE_MODEL
        elif self.plan and self.plan.obstacle:
            self.notify("The plan has an error, which is shown with its remedy.", severity="error")
        else:
            self.post_message(self.Launch(settings))
        return None


def _welcome(machine: Machine) -> Text:
    lines = [
        "Type a hub id or a folder to see its plan, then press Enter to launch it.",
        f"To try a small model first, press Enter now for {EXAMPLE_MODEL}.",
        *(f"{problem.message} {problem.remedy}" for problem in machine.problems),
    ]
    if not machine.gpus and not any(problem.severity == "error" for problem in machine.problems):
        lines.append("No GPU was found, so models run on the CPU.")
    return plain("\n\n".join(lines))

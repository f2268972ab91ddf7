"""The application: its screens, and what passes between them."""

import asyncio
import gc
import os
import signal
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events, on, work
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen, Screen
from textual.theme import ThemeProvider

from tplocal.app.tui import themes
from tplocal.app.tui.event_loop import in_background
from tplocal.app.tui.job_control import resume_cleanly
from tplocal.app.tui.key_priority import note_key
from tplocal.app.tui.page import Page, ShowRun, ShowSetup, StartLaunch, command
from tplocal.app.tui.setup.screen import SetupScreen
from tplocal.core.errors import Fix, TplocalError
from tplocal.core.hardware.machine import Machine
from tplocal.core.settings import Settings, as_typed, with_fix

if TYPE_CHECKING:
    from tplocal.app.tui.launches import Launches
    from tplocal.app.tui.run.screen import OwnLaunchScreen


_PAINT_SECONDS = 0.05


class TplocalApp(App[None]):
    TITLE = "tplocal"
    CSS_PATH: ClassVar[list[Any]] = ["app.tcss", "setup/setup.tcss", "run/run.tcss", "chat/chat.tcss"]
    BINDINGS: ClassVar[list[BindingType]] = [
        command("ctrl+q", "app.quit", "Quit", "Quit; a model may run on"),  # here, so that it ends the footer
        Binding("ctrl+p", "command_palette", "Commands", priority=True, show=False),
    ]

    def __init__(
        self, settings: Settings, *, start: bool = False, machine: Machine | None = None, attach: str | None = None
    ) -> None:
        """`machine` is another one to plan for, and `attach` names a running instance."""
        self._colourless = bool(os.environ.get("NO_COLOR"))
        super().__init__(ansi_color=self._colourless or None)
        self._settings = settings
        self._start = start
        self._machine = machine
        self._instance_name = attach
        self.launches: Launches | None = None
        self._run: OwnLaunchScreen  # once there are launches
        self._setup: SetupScreen
        for theme in (themes.DARK, themes.LIGHT, themes.COLOURLESS):
            self.register_theme(theme)
        self.ansi_theme_dark, self.ansi_theme_light = map(themes.ansi_palette, (themes.DARK, themes.LIGHT))
        wanted = themes.COLOURLESS.name if self._colourless else themes.remembered()
        self.theme = wanted if wanted in self.available_themes else themes.DARK.name

    def on_mount(self) -> None:
        if not self.is_headless:
            # Leaving through the event loop puts the terminal back as it was.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # In its turn: an exit in the middle of a mount leaves widgets without their children, and they fail.
                asyncio.get_running_loop().add_signal_handler(number, self.call_later, self.exit)
            resume_cleanly(self)
        if not self._colourless:
            self.theme_changed_signal.subscribe(self, lambda theme: themes.remember(theme.name))
        if self._start:
            self._show_launch(self._settings)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            note_key()
        await super().on_event(event)

    def get_default_screen(self) -> Screen[None]:
        if self._instance_name:
            from tplocal.app.instance.client import connect
            from tplocal.app.tui.run.screen import AttachedScreen

            return AttachedScreen(partial(connect, self._instance_name))
        self._setup = SetupScreen(self._settings, self._machine, self._discover)
        return self._setup

    def on_ready(self) -> None:
        self.set_timer(_PAINT_SECONDS, self._after_first_paint)

    async def _after_first_paint(self) -> None:
        if not self._instance_name:
            await self._setup.complete()
        if not self.is_headless:
            gc.freeze()  # what start-up made is there to stay
            gc.enable()

    def _discover(self) -> Machine:
        from tplocal.core.hardware.discovery import discover

        # A launch either stops the running models, or may put them to sleep.
        return self.launches.server.overview().holdings.released_on(discover()) if self.launches else discover()

    def _launch(self, settings: Settings, *, beside: bool) -> None:
        # These are imported at the first launch, which keeps them out of the time to the first paint.
        from tplocal.app.tui.launches import Launches

        if self.launches:
            self.launches.launch(settings, beside=beside)
            self._run.follow(self.launches.connect, settings.model)
            return
        launches = Launches(settings)
        launches.launch(settings, beside=False)

        from tplocal.app.tui.run.screen import OwnLaunchScreen  # while the server imports its own

        self._run = OwnLaunchScreen(launches, partial(self._relaunch, launches))
        self.install_screen(self._run, "run")
        self.launches = launches
        self._setup.has_launched = True

    def _show_launch(self, settings: Settings, *, beside: bool = False) -> None:
        try:
            self._launch(settings, beside=beside)
        except TplocalError as error:
            self._setup.show_error(error)
        else:
            self.push_screen(self._run)

    @on(StartLaunch)
    def _launch_requested(self, request: StartLaunch) -> None:
        if self.screen is not self._setup:
            return
        if self.launches:
            self._replace_or_add(self.launches, request.settings)
        else:
            self._show_launch(request.settings)

    @work(exclusive=True, group="replace-or-add")
    async def _replace_or_add(self, launches: "Launches", settings: Settings) -> None:
        others = await in_background(partial(launches.others, settings))
        if self.screen is not self._setup:
            return
        from tplocal.app.tui.launch_dialogs import replace_or_add

        answer = await self.push_screen_wait(replace_or_add(settings, others)) if others else "Replace"
        if answer:
            self._show_launch(settings, beside=answer == "Add")

    def _relaunch(self, launches: "Launches", fix: Fix) -> None:
        """Of the model on the screen. Any others of its pool run on."""
        try:
            settings = with_fix(launches.settings, fix)
            self._launch(settings, beside=launches.beside)
        except TplocalError as error:
            self._run.show_error(error)
        else:
            self._setup.fill(settings)

    @on(ShowSetup)
    def _show_setup(self) -> None:
        if self.launches and self.screen is self._run:
            self.pop_screen()

    @on(ShowRun)
    def _show_run(self) -> None:
        if self.launches and self.screen is self._setup:
            self.push_screen(self._run)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action not in ("setup", "running", "save_profile"):
            return True
        if self._instance_name:
            return False
        on_setup = self.launches is None or self._run not in self.screen_stack
        return {"setup": not on_setup, "running": on_setup and self.launches is not None}.get(action, True)

    def action_setup(self) -> None:
        self._show_setup()

    def action_running(self) -> None:
        self._setup.action_back()

    def action_save_profile(self) -> None:
        if self.launches and self._run in self.screen_stack:
            self._save_launch(self.launches.settings)
        else:
            self._setup.action_save_profile()

    @work(exclusive=True, group="save-launch")
    async def _save_launch(self, settings: Settings) -> None:
        """The model on the run screen, which need not be the one that the setup was left at."""
        from tplocal.app.tui.setup.profile_dialogs import only_profile_of, save_as_profile

        try:
            machine = await in_background(self._discover)
            name = await in_background(partial(only_profile_of, settings.model))
            await save_as_profile(self._run, {"gpus": "all"} | as_typed(settings), machine, name)
        except TplocalError as error:
            self._run.show_error(error)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for owner, binding in screen.commands() if isinstance(screen, Page) else ():
            action = binding.action.removeprefix("app.")
            if (owner if action == binding.action else self).check_action(action, ()):
                key = f"  ({self.get_key_display(binding)})" if binding.key else ""
                yield SystemCommand(binding.tooltip + key, "", partial(self.run_action, binding.action, owner))
        if not self._colourless:
            yield SystemCommand("Choose among all themes", "", self.action_change_theme)

    def action_help(self) -> None:
        from tplocal.app.tui.help_screen import HelpScreen

        if isinstance(self.screen, Page):
            self.push_screen(HelpScreen(self.screen))

    def action_command_palette(self) -> None:
        from tplocal.app.tui.dialogs import SearchPalette

        if not isinstance(self.screen, ModalScreen):
            self.push_screen(SearchPalette())

    def action_change_theme(self) -> None:
        from tplocal.app.tui.dialogs import SearchPalette

        self.push_screen(SearchPalette([ThemeProvider], placeholder="Search for themes…"))

    def action_switch_theme(self) -> None:
        if not self._colourless:
            self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    async def action_quit(self) -> None:
        if self.launches is None or self._run.status.ended:
            self.exit()
        elif not any(screen.name == "quit" for screen in self.screen_stack):
            from tplocal.app.tui.launch_dialogs import stop_or_leave

            self.push_screen(stop_or_leave(self.launches.settings, self._run.status), self._quit)

    def _quit(self, answer: str | None) -> None:
        if self.launches and answer == "Leave running":
            self.launches.server.detach()
        if answer:
            self.exit()

    def shut_down(self) -> int | None:
        """Returns the pid of the server process if that was left running."""
        if self.launches is None:
            return None
        server = self.launches.server
        server.close()
        return server.pid if server.detached else None

"""The application: its two screens, and the session and API server that outlive them."""

import asyncio
import signal
from typing import TYPE_CHECKING, ClassVar

from textual import on
from textual.app import App
from textual.binding import Binding, BindingType

from tplocal.app.tui.run_screen import RunScreen
from tplocal.app.tui.setup_screen import SetupScreen
from tplocal.core.session import Session
from tplocal.core.settings import Settings

if TYPE_CHECKING:
    from tplocal.app.server.server import ApiServer


class TplocalApp(App[None]):
    TITLE = "tplocal"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012 (Textual declares it)
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "quit", "Quit", priority=True)]

    def __init__(self, settings: Settings, *, start: bool = False) -> None:
        super().__init__()
        self._settings = settings
        self._start = start
        self.session: Session | None = None
        self._server: ApiServer | None = None

    def on_mount(self) -> None:
        if not self.is_headless:
            # Leaving through the event loop puts the terminal back as it was.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        self.push_screen(SetupScreen(self._settings))
        if self._start:
            self.post_message(SetupScreen.Launch(self._settings))

    @on(SetupScreen.Launch)
    def _launch(self, message: SetupScreen.Launch) -> None:
        if isinstance(self.screen, SetupScreen):
            screen = RunScreen(message.settings, self._serve)
            self.session = screen.session
            self.push_screen(screen)

    def _serve(self, session: Session) -> str:
        """Put the API in front of this session, and return its address."""
        from tplocal.app.server.server import ApiServer

        self._server = self._server or ApiServer(session.settings)
        self._server.session = session
        return f"{self._server.url}/v1"

    def shut_down(self) -> None:
        if self.session:
            self.session.stop()
        if self._server:
            self._server.close()

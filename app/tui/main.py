"""Run the terminal app, and leave nothing running behind it unless the user asks."""

import gc
import io
import os
import sys
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.settings import Settings

# Plans and the chat's layout are made on threads. Each time the event loop wakes it waits this long for a busy one, and
# a key takes several wakings.
_THREAD_SWITCH_SECONDS = 0.0005
# Young collections stay short by being frequent. A full one holds up a key, and Python's own thresholds start many.
_GC_THRESHOLDS = (700, 2, 200)
# Textual rests for one to two periods after each frame, which at its own 60 a second is up to 33 ms of a key's wait.
_MAX_FRAMES_PER_SECOND = 240


class _TerminalOutput(io.FileIO):
    """Textual's writer thread dies at a failed write, and the app then waits for it for ever, holding the cards."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # the terminal was closed
            return len(data)


def import_textual() -> None:
    """It reads its frame rate from the environment as it is imported. Our children must not inherit that."""
    is_users = "TEXTUAL_FPS" in os.environ
    os.environ.setdefault("TEXTUAL_FPS", str(_MAX_FRAMES_PER_SECOND))
    import textual.constants  # noqa: F401

    if not is_users:
        del os.environ["TEXTUAL_FPS"]


def run_terminal_app(settings: Settings, **options: Any) -> None:
    # Textual draws on stderr.
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise InputError("The terminal app needs a terminal.", "In a script, use tplocal serve or tplocal chat.")

    gc.disable()  # until the first paint: start-up makes many objects and no garbage
    import_textual()
    from tplocal.app.tui.app import TplocalApp

    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    screen = io.BufferedWriter(_TerminalOutput(sys.stderr.fileno(), "w", closefd=False))
    sys.stderr = sys.__stderr__ = io.TextIOWrapper(screen, "utf-8", "replace", line_buffering=True)  # type: ignore[misc]
    application = TplocalApp(settings, **options)
    try:
        application.run()
    finally:
        left_running = application.shut_down()
    if left_running:
        print(f"It runs in the background.\nTo return: tplocal attach. To end it: tplocal stop {left_running}")
    sys.exit(application.return_code or 0)

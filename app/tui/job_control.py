"""Going on after the process was stopped."""

import asyncio
import signal
from types import FrameType

from textual.app import App


def resume_cleanly(app: App[None]) -> None:
    """At SIGCONT Textual starts its terminal threads anew, but only SIGTSTP ends the old ones.

    After SIGSTOP two threads would read the keys, and the one that loses would keep the process from exiting.
    """
    loop = asyncio.get_running_loop()
    suspend, resume = signal.getsignal(signal.SIGTSTP), signal.getsignal(signal.SIGCONT)
    if not callable(suspend):
        return

    def restart_threads() -> None:
        with app.suspend():
            pass

    def leave_to_textual(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGCONT, resume)
        suspend(number, frame)

    signal.signal(signal.SIGTSTP, leave_to_textual)
    signal.signal(signal.SIGCONT, lambda number, frame: loop.call_soon_threadsafe(app.call_later, restart_threads))
    app.app_resume_signal.subscribe(app, lambda _: app.refresh(layout=True))  # after SIGTSTP the screen is blank

"""Drive the terminal app, and read its screen."""

import asyncio
import time
from contextlib import asynccontextmanager
from unittest import mock

from textual import events
from textual.color import TRANSPARENT
from textual.renderables.background_screen import BackgroundScreen

from tplocal.app.tui.app import TplocalApp
from tplocal.core.checkpoint import suggestions
from tplocal.core.settings import Settings


@asynccontextmanager
async def opened(size=(120, 40), *, start=False, machine=None, attach=None, all_suggestions=False, **settings):
    """The setup plans every suggestion, which takes seconds, so it usually gets only the smallest."""
    app = TplocalApp(Settings(**{"port": 0} | settings), start=start, machine=machine, attach=attach)
    entries = [entry for entry in suggestions.suggested() if all_suggestions or "SmolLM2" in entry.name]
    try:
        # After each key the pilot would wait up to a second for an idle process, which a launch never is.
        # Textual has no public setting for that.
        with mock.patch("textual._wait.SLEEP_IDLE", 1.0), mock.patch.object(suggestions, "suggested", entries.copy):
            async with app.run_test(size=size, notifications=True) as pilot:
                yield app, pilot
                # The pilot would end the app at once, even in the middle of a mount. Keys and signals wait their turn.
                app.call_later(app.exit)
                await until(lambda: app.return_code is not None)
    finally:
        await asyncio.to_thread(app.shut_down)


def screen_lines(app):
    segments = app.console.render(BackgroundScreen(app.screen, TRANSPARENT))
    return [line.rstrip() for line in "".join(segment.text for segment in segments).removesuffix("\n").split("\n")]


def screen_text(app):
    return " ".join(" ".join(screen_lines(app)).split())


async def until(condition, explain=str):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, explain()
        await asyncio.sleep(0.1)


async def shows(app, *texts):
    await until(lambda: all(text in screen_text(app) for text in texts), lambda: "\n".join(screen_lines(app)))


async def hides(app, text):
    await until(lambda: text not in screen_text(app), lambda: "\n".join(screen_lines(app)))


async def answered(app):
    await until(lambda: app.screen.query_one("ChatPanel").check_action("new", ()))


async def paste(pilot, text, *keys):
    pilot.app.post_message(events.Paste(text))
    await pilot.pause()
    await pilot.press(*keys)


def place_of(app, text):
    row, line = next((row, line) for row, line in enumerate(screen_lines(app)) if text in line)
    return line.index(text), row

"""Redraw the README's picture from a real launch on two CPU ranks: python docs/screenshot.py"""

import asyncio
import os
import re
import tempfile
from pathlib import Path

from textual import events

from tplocal.app.tui.app import TplocalApp
from tplocal.core.checkpoint.resolve import EXAMPLE_MODEL
from tplocal.core.settings import Settings

QUESTION = "Write a short Python function that checks whether a number is prime."


async def main() -> None:
    app = TplocalApp(Settings(model=EXAMPLE_MODEL, gpus="cpu", tp=2), start=True)
    try:
        async with app.run_test(size=(124, 34)) as pilot:
            await pilot.pause()
            chat = app.screen.query_one("ChatPanel")
            app.post_message(events.Paste(QUESTION))
            await pilot.pause()
            await pilot.press("enter")
            while not chat.check_action("new", ()):
                await asyncio.sleep(0.1)
            await asyncio.sleep(0.5)
            # Without the web font, the picture fetches nothing.
            picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(simplify=True), flags=re.DOTALL)
            Path(__file__).with_suffix(".svg").write_text(picture)
    finally:
        app.shut_down()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"XDG_DATA_HOME": home, "XDG_STATE_HOME": home}
        asyncio.run(main())

"""What keeps the event loop free for a key."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from textual.app import App
from textual.screen import ModalScreen
from textual.widgets import Static

from tplocal.app.tui import key_priority
from tplocal.app.tui.page import Page
from tplocal.app.tui.widgets import titled


async def test_a_page_rests_below_another_page_but_not_below_a_dialog():
    async with App().run_test() as pilot:
        await pilot.app.push_screen(page := Page())
        for cover, visible in ((Page(), False), (ModalScreen(), True)):
            await pilot.app.push_screen(cover)
            assert page.is_current == visible
            await pilot.app.pop_screen()
            assert page.is_current


async def test_only_a_new_title_repaints_a_panel():
    async with App().run_test():
        panel = titled(Static(), "[bold]Logs", "following")
        with mock.patch.object(panel, "refresh") as refresh:
            titled(panel, "[bold]Logs", "following")
            assert not refresh.called
            titled(panel, "[bold]Logs")
            assert refresh.call_count == 1
        assert (panel.border_title, panel.border_subtitle) == (r"\[bold]Logs", None)


async def test_the_stream_waits_once_for_a_key_even_if_it_is_held_down(monkeypatch):
    sleep = mock.AsyncMock(side_effect=lambda seconds: key_priority.note_key())
    monkeypatch.setattr(key_priority, "asyncio", mock.Mock(sleep=sleep))
    monkeypatch.setattr(key_priority, "time", mock.Mock(monotonic=lambda: 1.0))
    monkeypatch.setattr(key_priority, "_head_start_ends", 0.0)
    await key_priority.let_key_pass()
    assert sleep.await_count == 0
    key_priority.note_key()
    await key_priority.let_key_pass()
    assert sleep.await_count == 1


@pytest.mark.parametrize(("given", "printed"), [({}, "240 None"), ({"TEXTUAL_FPS": "30"}, "30 30")])
def test_the_frame_rate_reaches_textual_and_leaves_the_environment_as_it_was(given, printed):
    code = (
        "import os; from tplocal.app.tui.main import import_textual; import_textual(); import textual.constants; "
        "print(textual.constants.MAX_FPS, os.environ.get('TEXTUAL_FPS'))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TEXTUAL_FPS"} | given
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == printed

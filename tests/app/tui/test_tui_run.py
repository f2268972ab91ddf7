"""The run screen over scripted ranks, which can say anything and stand on any number of cards."""

import re
import socket

import pytest

from support.checkpoints import SMOL
from support.screens import hides, opened, paste, screen_text, shows, until
from support.stage import Script, stage
from tplocal.app.tui.run.base_screen import RunScreen

pytestmark = pytest.mark.usefixtures("own_home", "smol")


async def test_logs_are_filtered_searched_and_followed(monkeypatch):
    stage(monkeypatch, 3, Script(lines_per_second=10_000, total_lines=300))

    def steps():
        return [int(number) for number in re.findall(r"step (\d+)", screen_text(app))]

    async with opened((80, 24), model=SMOL, tp=3, start=True) as (app, pilot):
        await pilot.press("f4")
        await shows(app, "step 300", "/ search", "following")
        await pilot.press("pageup")
        await shows(app, "paused")
        await pilot.press("f", "r")
        await shows(app, "Logs: rank 0")
        assert {step % 3 for step in steps()} == {0}
        await pilot.press("l")
        await until(lambda: steps() == [150, 300])
        await pilot.press("slash", "p", "space", "1")
        await until(lambda: steps() == [150])
        await pilot.press("escape")
        await until(lambda: type(app.focused).__name__ == "_LogView")
        await pilot.press("escape")
        await until(lambda: type(app.focused).__name__ == "ChatInput")


@pytest.mark.thorough
@pytest.mark.slow
async def test_speculation_shows_as_tokens_a_step(monkeypatch):
    stage(monkeypatch, 1, Script(reply="Slowly " * 5000, tokens_per_second=50, accepted_drafts=2))
    async with opened(model=SMOL, start=True) as (app, pilot):
        await paste(pilot, "one", "enter")
        await shows(app, " a step │", "terminal answering")
        await pilot.press("escape")
        await shows(app, " a step", "first in")


@pytest.mark.thorough
async def test_many_ranks_give_way_to_the_chat_while_the_terminal_is_short(monkeypatch):
    stage(monkeypatch, 4, Script())
    async with opened(model=SMOL, tp=4, start=True) as (app, pilot):
        await shows(app, "Ready", "memory of plan")
        await pilot.resize_terminal(80, 24)
        await hides(app, "memory of plan")
        await pilot.resize_terminal(80, 40)
        await shows(app, "memory of plan")


async def test_a_remedy_asks_before_it_ends_a_model_that_serves(tiny, monkeypatch):
    stage(monkeypatch, 0, Script())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with opened((80, 24), model=str(tiny()), port=taken.getsockname()[1], start=True) as (app, pilot):
            await shows(app, "Ready", "The API is off")
            await pilot.press("f6")
            await shows(app, "Relaunch with --port")
            await pilot.press("y")
            await shows(app, "Ready", "/v1")


async def test_a_launch_names_its_model_before_the_server_answers(monkeypatch):
    stage(monkeypatch, 0, Script())
    monkeypatch.setattr(RunScreen, "_watch", lambda screen: None)
    async with opened((80, 24), model=SMOL, start=True) as (app, _):
        await shows(app, f"Preparing {SMOL}", "The server is getting ready. F12 cancels.")

"""The terminal app, driven by keys, over real CPU ranks."""

import asyncio
import html
import re
import time

import psutil
import pytest

from support.checkpoints import SMOL
from support.machines import machine
from support.processes import alive
from support.shapes import SHAPES, write_config
from tplocal.app.tui import setup_screen
from tplocal.app.tui.app import TplocalApp
from tplocal.app.tui.chat_panel import ChatPanel
from tplocal.core.events import LogLine
from tplocal.core.settings import Settings


@pytest.fixture
def open_app():
    apps = []

    def make(start=False, **settings):
        apps.append(TplocalApp(Settings(port=0, **settings), start=start))
        return apps[-1]

    yield make
    for app in apps:
        app.shut_down()


def screen_text(app):
    return html.unescape(" ".join(re.findall(r">([^<]*)</text>", app.export_screenshot()))).replace("\xa0", " ")


async def shows(app, text):
    deadline = time.monotonic() + 100
    while text not in " ".join(screen_text(app).split()):
        assert time.monotonic() < deadline, screen_text(app)
        await asyncio.sleep(0.3)


async def test_a_conversation_on_two_ranks_until_one_dies(smol, open_app):
    app = open_app(model=SMOL, gpus="cpu")
    async with app.run_test(size=(120, 40)) as pilot:
        await shows(app, "TP 1 on the CPU")
        await pilot.press("tab")
        await pilot.click("#tp")
        await pilot.press("2")
        await shows(app, "TP 2 on the CPU")
        await pilot.press("enter")
        await pilot.press(*"What is the capital of France?", "enter")
        await shows(app, "is Paris")
        await pilot.press("escape")
        await shows(app, "tok/s")
        await pilot.press(*"Say hi [/INST]", "enter")
        await shows(app, "reused")
        assert "Say hi [/INST]" in screen_text(app)
        assert [turn["role"] for turn in app.screen.query_one(ChatPanel).history] == ["user", "assistant"] * 2

        app.screen._collect(LogLine(1, "info", "[/bold] stays text"))
        await shows(app, "[/bold] stays text")
        ranks = [child for child in psutil.Process().children() if "tplocal.core.rank" in child.cmdline()]
        max(ranks, key=lambda rank: (rank.create_time(), rank.pid)).kill()
        await shows(app, "Rank 1 was killed by SIGKILL")
        assert not any(map(alive, ranks))
        await pilot.press("ctrl+s")
        await shows(app, "Launch")


async def test_the_plan_follows_the_ticked_cards(tmp_path, monkeypatch, open_app):
    monkeypatch.setattr(setup_screen, "discover", lambda: machine("3090", "3090", "3090"))
    app = open_app(model=str(write_config(tmp_path, SHAPES["Qwen3-32B"])))
    async with app.run_test(size=(80, 24)) as pilot:
        await shows(app, "TP 3 on GPUs 0, 1, 2")
        await pilot.press("tab")
        await pilot.press("down", "space")
        await shows(app, "Does not fit")


async def test_start_shows_why_a_launch_failed(open_app):
    app = open_app(model="/no/such/[/folder]", start=True)
    async with app.run_test(size=(80, 24)):
        await shows(app, "There is no folder named /no/such/[/folder]")
        assert type(app.focused).__name__ == "ChatInput"

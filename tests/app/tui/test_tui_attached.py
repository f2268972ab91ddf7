"""The run screen's panels and dialogs, attached to instances that report what a test tells them to."""

import asyncio
import json
import os
import shlex
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.fake_instance import FakeInstance
from support.screens import hides, opened, paste, place_of, screen_lines, screen_text, shows, until
from tplocal.app.connect.endpoint import Endpoint
from tplocal.app.connect.recipes import recipes
from tplocal.app.instance.protocol import (
    CancelRequest,
    Describe,
    Member,
    RankStatus,
    RequestStatus,
    StartChat,
    Status,
    Stop,
    Watch,
)
from tplocal.app.tui.chat.painters import _in_rows
from tplocal.app.tui.run.gauges import graph
from tplocal.core.errors import Problem
from tplocal.core.hardware.telemetry import Telemetry
from tplocal.core.launch.events import NO_RANK, LogLine
from tplocal.core.protocol.reports import SchedulerStats
from tplocal.core.units import GIB

SNAPSHOTS = Path(__file__).with_name("snapshots")
pytestmark = pytest.mark.usefixtures("own_home")

NOON = time.mktime((2026, 1, 1, 12, 34, 56, 0, 0, -1))
CARD = RankStatus(
    device="GPU 0 3090", planned_bytes=22 * GIB, gpu_uuid="0", phase="ready", reading=Telemetry(20 * GIB, 95, 70, 310)
)
OLDER = Status(
    model="org/big",
    name="big",
    pid=1,
    state="ready",
    context=8192,
    api_url="http://0.0.0.0:8000/v1",
    ranks=(CARD,),
    load=SchedulerStats(2, 1, 37, 100, 0),
    tokens_per_second=80,
)
READY = replace(OLDER, requests=(), planned_tokens_per_second=(43.0,), planned_prompt_tokens_per_second=2100)
READING = RequestStatus(
    id=2,
    route="POST /v1/messages",
    client="reader@127.0.0.1",
    seconds=1,
    submitted=True,
    prompt_tokens=4000,
    prefilled_tokens=2400,
    cached_tokens=1000,
)
ANSWERING = replace(
    READING,
    id=1,
    client="writer@10.0.0.7",
    prefilled_tokens=4000,
    output_tokens=412,
    tokens_per_second=61.0,
    prompt_tokens_per_second=2250,
    draft_tokens=400,
    accepted_draft_tokens=300,
)
REFUSED = RequestStatus(id=0, route="POST /[b]x", client="[red]c", seconds=0, status=404, error="[/]not_found (a.py:1)")


async def test_a_wide_screen_has_everything_and_f5_leaves_the_chat():
    lines = [LogLine(0, "info", "warming up", NOON), LogLine(NO_RANK, "info", "12:34:56 chat 200", NOON)]
    status = replace(READY, requests=(ANSWERING, READING, REFUSED), expert_hit_rate=0.87)
    with FakeInstance(status, lines):
        async with opened((200, 50), attach="big") as (app, pilot):
            await shows(app, "writer@10.0.0.7 answering 4,000 25% 412 61.0 75%", "reader prompt 60%")
            await shows(app, "[red]c [/]not_found", "12:34:56 0 warming up", "12:34:56 > chat 200")
            await shows(app, "plan 43.0", "reading 2,250 tok/s", "plan 2,100 tok/s", "87%", "20.0/22.0 GiB", "70°C")
            assert app.screen.query_one("#answer Digits").value == "61.0"
            await pilot.press("f5")
            await hides(app, "writer")
            await shows(app, "61.0 tok/s, plan 43.0 prompt 60% cache 37% 2 running 1 queued", "Experts 87%")


async def test_delete_cancels_the_request_that_was_highlighted_although_the_rows_move():
    with FakeInstance(replace(READY, requests=(ANSWERING, READING))) as instance:
        async with opened((80, 24), attach="big") as (app, pilot):
            await shows(app, "prompt 60%", "Chat")
            await pilot.press("f5", "down")
            instance.status = replace(READY, requests=(READING, replace(ANSWERING, status=200)))
            await shows(app, "done")
            await pilot.press("delete")
            await shows(app, "End the request of reader@127.0.0.1")
            await pilot.press("y")
            await until(lambda: CancelRequest(READING.id) in instance.received)
            await pilot.press("down", "delete")
            await shows(app, "already ended")
            await pilot.press("escape")
            await until(lambda: type(app.focused).__name__ == "ChatInput")


async def test_f7_turns_the_screen_and_the_chat_to_another_model():
    members = (
        Member(name="big", model="org/big", state="ready"),
        Member(name="wee", model="org/[wee]", state="asleep"),
    )
    big = replace(READY, pool=True, members=members)
    wee = replace(big, name="wee", model="org/[wee]", state="asleep")
    with FakeInstance(big, [LogLine(0, "info", "a line of big")]), FakeInstance(wee, reply="Wee speaks."):
        async with opened(attach="big") as (app, pilot):
            await shows(app, "● big ready │", "wee asleep org/[wee]", "a line of big")
            await pilot.press("f8")
            await shows(app, "also serves wee.")
            await pilot.press("escape")
            await pilot.press("f7")
            await shows(app, "Esc closes", "asleep · org/[wee]")
            await pilot.press("enter")
            await shows(app, "Asleep org/[wee]")
            await paste(pilot, "Hello", "enter")
            await shows(app, "Wee speaks.")
            assert "a line of big" not in screen_text(app)


async def test_the_api_key_is_shown_and_copied_only_on_request():
    with FakeInstance(READY, api_key="sesame"):
        async with opened((80, 24), attach="big") as (app, pilot):
            await shows(app, "Ready")
            assert not {"f2", "f3", "ctrl+s"} & {binding.key for _, binding in app.screen.commands()}
            await pilot.press("f8")
            await shows(app, "http://127.0.0.1:8000/v1", "API key YOUR_API_KEY")
            await pilot.press("down", "enter")
            await shows(app, "Bearer YOUR_API_KEY")
            assert "Bearer YOUR_API_KEY" in app.clipboard
            await pilot.press("k", "enter")
            await shows(app, "Bearer sesame")
            assert "Bearer sesame" in app.clipboard


async def test_a_launch_gives_the_logs_the_side_and_the_welcome_fits_below_the_cards():
    starting = replace(READY, state="starting", ranks=(replace(CARD, phase="loading"),) * 8)
    with FakeInstance(starting) as instance:
        async with opened((120, 24), attach="big") as (app, _):
            await shows(app, "7 GPU", "8,192 tokens of context", "Logs")
            await until(lambda: app.screen.query_one("Transcript").max_scroll_y == 0)
            assert "Requests" not in screen_text(app)
            instance.status = READY
            await shows(app, "Requests")


async def test_an_older_instance_shows_what_it_has():
    lines = [LogLine(NO_RANK, "info", "12:34:56 chat 200")]
    with FakeInstance(OLDER, lines, understands=Describe | Watch | StartChat | Stop):
        async with opened(attach="big") as (app, pilot):
            await shows(app, "Ready", "> 12:34:56 chat 200", "80 tok/s")
            assert app.screen.query_one("#answer Digits").value == "40.0"
            await pilot.resize_terminal(80, 24)
            await pilot.press("f5")
            await shows(app, "An older tplocal runs this instance")
            await pilot.press("f8")
            await shows(app, "Model org/big", "YOUR_API_KEY")


@pytest.mark.parametrize(("size", "cards"), [((80, 24), 3), ((120, 40), 8)])
async def test_the_layout_holds(size, cards):
    """Rewrite the snapshots with TPLOCAL_UPDATE_SNAPSHOTS=1."""

    def picture():
        return "\n".join(screen_lines(app)) + "\n"

    ranks = tuple(replace(CARD, device=f"GPU {index} 3090") for index in range(cards))
    status = replace(READY, ranks=ranks, sample=1, first_token_seconds=0.31, requests=(ANSWERING, READING, REFUSED))
    path = SNAPSHOTS / "run-{}x{}.txt".format(*size)
    with FakeInstance(status, [LogLine(0, "info", "ready", NOON)], reply="Use a **slice**: `items[::-1]`."):
        async with opened(size, attach="big") as (app, pilot):
            await shows(app, "Ready")
            await paste(pilot, "How do I reverse a list?", "enter")
            await shows(app, "regenerate", "^n New")
            if os.environ.get("TPLOCAL_UPDATE_SNAPSHOTS"):
                await asyncio.sleep(3)
                path.write_text(picture())
            await until(lambda: picture() == path.read_text(), picture)


def test_recipes_keep_odd_names_as_text():
    odd = 'it\'s "$(odd)"'
    texts = {each.title: each.text for each in recipes(Endpoint("http://[::1]:8000/v1", odd, odd, 8192), odd)}
    assert shlex.split(texts["Codex"]) == ["tplocal", "connect", "codex", "--instance", odd]
    curl = shlex.split(texts["curl"])
    assert f"Authorization: Bearer {odd}" in curl
    assert json.loads(curl[-1])["model"] == odd
    assert odd in compile(texts["Python"], "recipe", "exec").co_consts


def test_a_graph_has_a_fixed_scale():
    assert [row.plain for row in graph([0, 50, 100, 200], 100, 5, 2, "$accent")] == ["   ▇▇", "·▁███"]


async def test_the_lack_of_a_gpu_is_told_for_the_first_model_only():
    no_gpu = Problem("no-gpu", "info", "No GPU was found.")
    with FakeInstance(replace(READY, notices=(no_gpu,)), reply="Hello there.") as instance:
        async with opened(attach="big") as (app, pilot):
            await shows(app, "No GPU")
            await paste(pilot, "Hi", "enter")
            await shows(app, "Hello there.", "regenerate")
            instance.status = replace(READY, model="org/next", state="planning", pool=True)
            await shows(app, "Planning", "its requests finish first")
            instance.status = replace(READY, model="org/next", notices=(no_gpu, Problem("other", "info", "Later.")))
            await shows(app, "Later.")
            assert place_of(app, "No GPU")[1] < place_of(app, "Hello there.")[1]


def test_a_narrow_chat_breaks_a_reply_s_figures_between_them():
    rows = _in_rows("132 tokens · 70.0 tok/s · first in 0.01 s", 36)
    assert [row.plain for row in rows] == ["132 tokens · 70.0 tok/s", "first in 0.01 s"]

"""Replacing a model, or adding one, while one runs. The ranks are scripted, and so is the download."""

import asyncio
import shutil
import threading

import httpx
import pytest
from textual import events

from support.checkpoints import SMOL
from support.screens import answered, hides, opened, paste, shows, until
from support.stage import Script, stage
from tplocal.app.conversations.store import ConversationFile, saved_paths
from tplocal.app.instance.client import running
from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.errors import RankError, StoppedError
from tplocal.core.launch.cluster import Cluster
from tplocal.core.settings import Settings
from tplocal.profiles.store import load_profile, profile_names

pytestmark = pytest.mark.usefixtures("own_home")


async def launch(app, pilot, settings, *answer):
    await pilot.press("f2")
    app._setup.fill(settings)
    await pilot.pause()
    await pilot.press("ctrl+l")
    if answer:
        await shows(app, "Replace stops")
        await pilot.press(*answer)


async def showing(app, model, state="ready"):
    await until(lambda: (app._run.status.model, app._run.status.state) == (model, state), lambda: app._run.status)


async def answers_as(url, model=None):
    body = {"prompt": "Hi", "model": model}
    return (await asyncio.to_thread(httpx.post, f"{url}/completions", json=body, trust_env=False)).json().get("model")


async def listed():
    return [(each.name, each.state, each.pool) for each in await asyncio.to_thread(running)]


@pytest.mark.slow
async def test_the_running_model_serves_until_the_next_is_on_disk_and_checked(tiny, tmp_path, monkeypatch):
    old, new = (str(shutil.copytree(tiny(), tmp_path / name)) for name in ("old", "new"))
    downloaded = threading.Event()

    def fetch(cluster, checkpoint, stop, report, notify):
        while checkpoint.needs_download and not downloaded.wait(0.02):
            report(1, 2)
            if stop.is_set():
                raise StoppedError
        return checkpoint

    stage(monkeypatch, 0, Script(reply="Hello there."))
    monkeypatch.setattr(Checkpoint, "needs_download", property(lambda checkpoint: checkpoint.name == new))
    monkeypatch.setattr(Cluster, "fetch", fetch)
    async with opened(model=old, gpus="cpu", start=True) as (app, pilot):
        await shows(app, "Ready", "/v1")
        url = app.screen.status.api_url

        async def served():
            return await answers_as(url)

        async def choose_the_new_one():
            await launch(app, pilot, Settings(model=new, gpus="cpu", port=0), "enter")

        await choose_the_new_one()
        await shows(app, "Downloading", "serves until")
        assert await served() == old
        await paste(pilot, "Are you there?", "enter")
        await shows(app, "Hello there.")
        await answered(app)
        assert ConversationFile(saved_paths()[0]).conversation.exchanges[0].model == old

        await pilot.press("f12", "enter")
        await showing(app, old)
        assert await served() == old

        tokenizer = (tmp_path / "new" / "tokenizer.json").read_text()
        (tmp_path / "new" / "tokenizer.json").write_text("{")
        downloaded.set()
        await choose_the_new_one()
        await shows(app, "Ready", "was not launched", "usable")
        assert await served() == old

        (tmp_path / "new" / "tokenizer.json").write_text(tokenizer)
        await choose_the_new_one()
        await showing(app, new)
        assert await served() == new
        await hides(app, "serves until")
        assert [each.name for each in await asyncio.to_thread(running)] == ["new"]


@pytest.mark.slow
async def test_a_model_is_added_behind_the_same_port_and_leaves_it_again(tiny, tmp_path, monkeypatch):
    first, second = (str(shutil.copytree(tiny(), tmp_path / name)) for name in ("first", "second"))
    script = Script(reply="Hello there.")
    stage(monkeypatch, 0, script)
    async with opened(model=first, gpus="cpu", start=True) as (app, pilot):
        await shows(app, "Ready", "/v1")
        before = app.screen.status
        url = before.api_url

        (tmp_path / "second" / "tokenizer.json").rename(tmp_path / "aside")
        (tmp_path / "second" / "tokenizer.json").write_text("{")
        await launch(app, pilot, Settings(model=second, gpus="cpu", port=0), "right", "enter")
        await shows(app, "was not launched")
        await showing(app, first)
        (tmp_path / "aside").rename(tmp_path / "second" / "tokenizer.json")

        await launch(app, pilot, Settings(model=second, gpus="cpu", port=0), "right", "enter")
        await showing(app, second)
        status = app.screen.status
        assert [(each.name, each.state, each.default) for each in status.members] == [
            ("first", "ready", True),
            ("second", "ready", False),
        ]
        assert status.api_url == url
        assert [await answers_as(url, name) for name in (first, second, "other")] == [first, second, first]
        assert await answers_as(url, "second") == second  # the name on the screen

        await pilot.press("f12", "right", "enter")  # restarts this one alone
        await until(lambda: app.screen.status.started_at > status.started_at and app.screen.status.state == "ready")
        assert await listed() == [("first", "ready", True), ("second", "ready", True)]

        app.screen.choose_member("first")
        await showing(app, first)
        assert app.screen.status.started_at == before.started_at
        await pilot.press("ctrl+s")  # the setup is still at the second
        await shows(app, "A profile keeps")
        await pilot.press("enter")
        await until(profile_names)
        assert profile_names() == ["first"]
        assert load_profile("first").options == {"model": first, "gpus": "cpu", "port": 0}
        await pilot.press("f12", "enter")
        await shows(app, "was stopped")
        await showing(app, second)
        await until(lambda: not app.screen.status.pool)
        assert await listed() == [("second", "ready", False)]
        assert await answers_as(url, first) == second

        script.failures.append(RankError("It crashed."))  # alone again, it does not hide a crash in a sleep
        await showing(app, second, "failed")


@pytest.mark.slow
async def test_a_model_with_another_key_is_not_added_to_an_open_port(tiny, monkeypatch):
    stage(monkeypatch, 0, Script())
    async with opened(model=str(tiny()), gpus="cpu", start=True) as (app, pilot):
        await shows(app, "Ready")
        await launch(app, pilot, Settings(model=str(tiny("qwen2")), gpus="cpu", port=0, api_key="secret"))
        await shows(app, "give it the same api-key")
        assert [button.name for button in app.screen.query("Button")] == ["Replace", None]


@pytest.mark.slow
async def test_the_footer_offers_a_restart_once_the_model_has_ended(tiny, monkeypatch):
    stage(monkeypatch, 0, Script())
    async with opened(model=str(tiny()), gpus="cpu", start=True) as (app, pilot):
        await shows(app, "Ready", "f12 Stop")
        await pilot.press("f12", "enter")
        await shows(app, "Stopped", "f12 Restart")
        await pilot.press("f12", "enter")
        await shows(app, "Ready", "f12 Stop")


@pytest.mark.parametrize("before", [pytest.param("ready", marks=pytest.mark.thorough), "starting"])
@pytest.mark.slow
async def test_a_stop_in_one_burst_with_a_restart_stops_the_new_launch(smol, monkeypatch, before):
    script = Script(phase_seconds=0 if before == "ready" else 600)
    stage(monkeypatch, 1, script)
    async with opened(model=SMOL, start=True) as (app, _):
        await showing(app, SMOL, before)
        first, script.phase_seconds = app.screen.status.started_at, 600
        for key in ("f12", "right", "enter", "f12", "enter"):
            app.post_message(events.Key(key, None))
        await until(lambda: app._run.status.started_at > first and app._run.status.state == "stopped")
        assert await listed() == []

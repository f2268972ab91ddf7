"""The setup screen."""

import asyncio
import os
import re
from pathlib import Path

import pytest
from textual import events
from textual.geometry import Size

from support.machines import card, machine
from support.model_list import judged
from support.screens import hides, opened, paste, place_of, screen_lines, screen_text, shows, until
from support.shapes import SHAPES, write_config
from support.stage import stage_machine
from tplocal.app.tui.app import TplocalApp
from tplocal.app.tui.page import Page
from tplocal.app.tui.setup.screen import SetupScreen
from tplocal.core.checkpoint import catalog
from tplocal.core.errors import Problem
from tplocal.core.hardware import discovery
from tplocal.core.settings import Settings
from tplocal.profiles.store import load_profile, profile_names

THREE = machine("3090", "3090", "3090")


@pytest.fixture(autouse=True)
def offline_with_an_empty_cache(own_home, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
async def test_the_verdict_and_the_marks_follow_the_ticks_and_the_cards(tmp_path, monkeypatch):
    write_config(tmp_path / "[b]big", SHAPES["Qwen3-32B"])
    now = [THREE]
    monkeypatch.setattr(discovery, "discover", lambda: now[0])
    async with opened((80, 24)) as (app, pilot):
        await shows(app, "● ./[b]big 61.0 GiB BF16 ✓", "✓ FITS", "TP 3 on GPUs 0, 1, 2 · speeds predicted")
        await pilot.press("down")
        await shows(app, "Del deletes")
        await pilot.press("up")
        await shows(app, "╭─ ./[b]big")
        await pilot.press("tab")
        await until(lambda: app.screen.query_one("Cards").has_focus_within)
        await pilot.press("down", "space")
        await shows(app, "[ ] 1 3090", "✗ TOO LARGE", "▆ too much", "BF16 ✗", "F6 sets gpus 0,1,2 tp 3")
        await pilot.press("ctrl+l")
        await shows(app, "▌")  # the refusal's toast
        app.clear_notifications()
        assert app.launches is None
        await pilot.press("f6")
        await shows(app, "[x] 1 3090", "✓ FITS")
        now[0] = machine("3090", "3090", card(2, "3090", used_mib=20_000))
        await shows(app, "of 4.5 GiB", "✗ TOO LARGE")
        await pilot.press("f5")
        await shows(app, "Does not fit", "Overhead")


@pytest.mark.slow
async def test_profiles_are_saved_listed_first_and_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("TPLOCAL_API_KEY", "from-the-environment")
    folder = str(write_config(tmp_path / "small", SHAPES["Qwen3-8B"]))
    given = {"gpus": ("0", "2"), "context": 4096, "max_batch": 4, "api_key": "from-the-environment"}
    async with opened(machine=THREE, model=folder, **given) as (app, pilot):
        await shows(app, "context 4k", "Planning for the test machine", "memory max-batch 4", "api api-key │")
        await pilot.press("enter")
        await shows(app, "This plan is for")
        await pilot.press("ctrl+s")
        await paste(pilot, "a/b", "enter")
        await shows(app, "cannot name a profile")
        await pilot.press("ctrl+u", "w", "enter")
        await shows(app, "★ w · ")
        cards = ["GPU-00ab-3090", "GPU-22ab-3090"]
        assert load_profile("w").options == {"model": folder, "gpus": cards, "context": "4k", "max_batch": 4, "port": 0}

        await pilot.click("#context")
        await pilot.press("ctrl+u", "ctrl+k", "x")
        await shows(app, "Error: context cannot be 'x'")
        await pilot.press("escape")
        await until(lambda: app.focused.id == "model")
        await pilot.press("up")  # the profile's row brings its settings
        await shows(app, "context 4k", "✓ FITS")
        await pilot.press("down")  # and leaving it brings back the others
        await shows(app, "context x", "CANNOT RUN")

        await pilot.press("up")
        await shows(app, "context 4k", "✓ FITS")
        await pilot.click("#context")
        await pilot.press("end", "ctrl+u")
        await shows(app, "context auto")
        await pilot.press("ctrl+s")
        await shows(app, "A profile keeps")
        await pilot.press("enter")
        await shows(app, "Replace its settings?")
        await pilot.press("y")
        await until(lambda: "context" not in load_profile("w").options)
        await pilot.click(offset=place_of(app, "★"))
        await pilot.press("delete")
        await shows(app, "Delete the profile w?")
        await pilot.press("y")
        await hides(app, "★")
        assert not profile_names()


@pytest.mark.slow
async def test_a_second_model_is_not_offered_the_profile_of_the_first(tmp_path):
    for name in ("one", "two"):
        write_config(tmp_path / name, SHAPES["Qwen3-8B"])
    async with opened(machine=THREE, model="./one") as (app, pilot):

        async def save(model):
            app.screen.fill(Settings(model=model))
            await pilot.press("ctrl+s")
            await shows(app, f"A profile keeps {model}")
            return app.screen.query_one("Input").value

        await save("./one")
        await paste(pilot, "work", "enter")
        await shows(app, "tplocal --profile work")
        assert await save("./one") == "work"
        await pilot.press("escape")
        assert await save("./two") == "two"
        await paste(pilot, "work", "enter")
        await shows(app, "Replace its model,")


@pytest.mark.slow
async def test_enter_applies_an_alternative_and_a_fold_takes_a_value(tmp_path):
    folder = str(write_config(tmp_path / "small", SHAPES["Qwen3-8B"]))
    async with opened((80, 24), machine=machine("3090", "3090"), model=folder) as (app, pilot):
        await shows(app, "✓ FITS", "Alternatives")
        await pilot.click(offset=place_of(app, "Alternatives"))
        await shows(app, "▶ TP 2 on GPUs 0, 1 (auto)", "2 stages on")
        await pilot.click(offset=place_of(app, "2 stages on"))
        await pilot.press("enter")
        await shows(app, "▶ 2 stages on", "3090 L1-", "TP 2 on GPUs 0, 1 (auto)")
        await pilot.press("ctrl+t")
        await shows(app, "tp 1", "parallelism pp 2")
        await pilot.click(offset=place_of(app, "parallelism"))
        await shows(app, "replicas auto", "transport auto")
        # Textual looks a key's binding up late, so under load a key may reach the next key's widget.
        await pilot.press("tab")
        await until(lambda: app.focused.id == "pp")
        await pilot.press("backspace")
        await shows(app, "pp auto")
        await pilot.press("tab")
        await until(lambda: app.focused.id == "replicas")
        await pilot.press("2")
        await shows(app, "2 replicas of TP 1", "3090 R1")


@pytest.mark.parametrize(("size", "cards"), [((80, 24), 3), ((120, 40), 2)])
@pytest.mark.slow
async def test_the_layout_holds(size, cards):
    """Rewrite the snapshots with TPLOCAL_UPDATE_SNAPSHOTS=1."""
    path = Path(__file__).with_name("snapshots") / "setup-{}x{}.txt".format(*size)
    async with opened(size, machine=stage_machine(cards), tp=cards, all_suggestions=True) as (app, _):

        def picture():
            return "\n".join(screen_lines(app)) + "\n"

        if os.environ.get("TPLOCAL_UPDATE_SNAPSHOTS"):
            await until(lambda: judged(app))
            await asyncio.sleep(5)
            path.write_text(picture())
        await until(lambda: picture() == path.read_text(), picture)


@pytest.mark.slow
async def test_notes_never_push_the_verdict_or_the_bars_out_of_view(tmp_path):
    problems = tuple(Problem("odd", "warning", f"Oddity {number}. " * 30) for number in range(6))
    folder = str(write_config(tmp_path / "small", SHAPES["SmolLM2-135M"]))
    async with opened((80, 24), machine=machine(*["3090"] * 8, problems=problems), model=folder, tp=1) as (app, pilot):
        always = ["✓ FITS 8k context", "Host RAM ▆", "/dev/shm ▆", *(f"{index} 3090 ▆" for index in range(8))]
        await shows(app, "Warning: Oddity 0", *always)
        assert place_of(app, "0 3090")[1] == place_of(app, "4 3090")[1]
        await pilot.press("tab", "tab")
        await until(lambda: re.search(r"0 3090(.*\n){4}.*4 3090", "\n".join(screen_lines(app))))
        await pilot.press("tab", "tab")
        await until(lambda: app.focused.max_scroll_y > 20 and app.focused.size.height)
        await pilot.press("end")
        await shows(app, "Why: ", *always)


@pytest.mark.slow
async def test_help_palette_theme_and_another_machine():
    async with opened((80, 24), machine=THREE) as (app, pilot):
        await shows(app, "3 of 3 ticked", "Quit")
        await pilot.press("f1")
        await shows(app, "called a")
        await pilot.press("escape", "f9", "ctrl+p")
        await paste(pilot, "another machine")
        await hides(app, "Save this setup")
        await shows(app, "Plan for another machine")
        await pilot.press("enter")
        await shows(app, "8xh100")
        await pilot.press("end", "enter")
        await shows(app, "8 of 8 ticked", "NVLink")
    async with opened(machine=THREE) as (app, _):
        assert not app.current_theme.dark
        assert "Traceback" not in screen_text(app)


async def test_a_terminal_that_is_too_small_says_so():
    async with opened((50, 24), machine=THREE) as (app, pilot):
        await shows(app, "Too small")
        await pilot.resize_terminal(80, 23)
        await hides(app, "Too small")
        await pilot.resize_terminal(80, 10)
        await shows(app, "Too small")


async def test_quitting_just_after_the_first_paint_is_clean(monkeypatch):
    complete = SetupScreen.complete

    async def after_quitting(screen):
        screen.app.exit()
        await complete(screen)

    monkeypatch.setattr(SetupScreen, "complete", after_quitting)
    app = TplocalApp(Settings())
    await app.run_async(headless=True)
    assert app.return_code == 0


async def test_an_outdated_resize_is_dropped():
    async with opened(machine=THREE) as (app, pilot):
        for keys, text in ([], "Models"), (["f1"], "Esc closes"), (["escape", "ctrl+p"], "Search for commands"):
            await pilot.press(*keys)
            await shows(app, text)
            app.screen.post_message(events.Resize(Size(80, 24), Size(80, 24)))
            await pilot.pause()
            assert app.screen.outer_size == (120, 40)
        assert app.screen_stack[0].has_class("-wide", "-tall")


async def test_a_notice_keeps_its_command_on_one_line():
    command = "tplocal --profile qwen3-coder-30b-a3b-instruct-gguf-q4_k_m"
    async with opened((80, 24), machine=THREE) as (app, _):
        app.screen.show_notice(f"Saved. To serve it without this app:\n{command}")
        await shows(app, "Saved. To serve it without this app:", command)


async def test_a_wide_terminal_has_the_whole_plan_in_two_columns_above_the_models(tmp_path):
    model = str(write_config(tmp_path / "small", SHAPES["Qwen3-8B"]))
    async with opened((200, 50), machine=THREE, model=model) as (app, pilot):
        await shows(app, "✓ FITS")
        await pilot.press("f5")
        await shows(app, "The whole plan", "Overhead", "Models")
        assert place_of(app, "Fits")[0] < 100 < place_of(app, "Overhead")[0]


async def test_the_first_layout_already_suits_the_terminal(monkeypatch):
    classes_at_mount = set()
    monkeypatch.setattr(Page, "on_mount", lambda page: classes_at_mount.update(page.classes), raising=False)
    async with opened((120, 40), machine=THREE) as (app, _):
        await shows(app, "3 of 3 ticked", "Quit")
    assert {"-wide", "-tall"} <= classes_at_mount


def test_the_catalog_finds_folders_and_is_quiet_offline(tmp_path):
    write_config(tmp_path / "models" / "owner" / "one", SHAPES["Qwen3-8B"])
    write_config(tmp_path / "some-program", {"theme": "dark"})
    assert [entry.name for entry in catalog.on_this_machine()] == ["~/models/owner/one"]
    assert catalog.on_the_hub("qwen") == []
    assert catalog.in_folders("~nobody/\0") == []

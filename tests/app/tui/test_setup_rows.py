"""What the setup shows of a plan, and what its rows apply. No screen is needed."""

import re

import pytest

from support.machines import machine
from support.shapes import write_config
from tplocal.app.render.field_names import with_field_names
from tplocal.app.render.wording import speed_summary, whole
from tplocal.app.tui.setup import choices
from tplocal.app.tui.setup.fit_table import _wrapped
from tplocal.app.tui.setup.listing import Listing
from tplocal.app.tui.setup.outcome import short_rate
from tplocal.app.tui.setup.summaries import judge, outcome_of
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.checkpoint.suggestions import sketch, suggested
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import Settings, with_fix

MODEL = "Qwen/Qwen3.8-27B-FP8"


@pytest.mark.parametrize("cards", [("3090", "3090", "3090", "3090"), ("5090", "4090", "3060")])
def test_each_alternative_gives_the_plan_that_its_row_shows(cards):
    checkpoint, cards = sketch(MODEL), machine(*cards)
    settings = Settings(model=MODEL, tp=2, split=(1.0, 1.0))
    weighed = make_plan(checkpoint, cards, Settings(model=MODEL)).alternatives
    rows = list(choices.layouts(checkpoint, cards, settings, None))
    assert len(rows) > 2
    for row, alternative in zip(rows, weighed, strict=True):
        settings = with_fix(settings, row.fix)
        applied = whole(make_plan(checkpoint, cards, settings))
        assert applied.shape == alternative.shape
        assert (applied.context, applied.tokens_per_second) == (row.fit.context, row.fit.tokens_per_second)


def test_the_bars_add_up_to_the_plan_and_its_parts_are_named():
    name = "Qwen/Qwen3.5-122B-A10B-FP8"
    plan = make_plan(sketch(name), machine("3090", "4090"), Settings(model=name, pp=2))
    outcome = outcome_of(plan, 0)
    assert outcome.summary == "2 stages on GPUs 0, 1 · speeds predicted · experts in RAM · MTP drafter"
    assert outcome.caveat == "experts in RAM"
    assert {uuid: use.total for uuid, use in outcome.cards.items()} == {
        rank.gpu.uuid: rank.memory.total for rank in plan.ranks
    }
    assert (outcome.ram.total, outcome.ram.weights) == (plan.host_ram.need_bytes, plan.offloaded_bytes)
    assert {"Experts", "Drafter", "Stages"} <= dict(outcome.remarks).keys()


@pytest.mark.parametrize(("cards", "caveat"), [((), "but slow"), (("3090",), "")])
def test_the_verdict_says_when_a_fit_is_slow(cards, caveat):
    name = "Qwen/Qwen3-14B-AWQ"
    outcome = outcome_of(make_plan(sketch(name), machine(*cards), Settings(model=name)), 0)
    assert (outcome.state, outcome.caveat) == ("fits", caveat)


def test_a_prompt_rate_that_is_not_predicted_is_not_shown_as_zero(tmp_path):
    folder = str(write_config(tmp_path, {"model_type": "gpt2"}))
    plan = make_plan(resolve(folder), machine("3090"), Settings(model=folder))
    assert re.fullmatch(r"Answers at [\d,.]+ tok/s \(predicted\)", speed_summary(plan))
    assert outcome_of(plan, 0).figures[2] == ("-", "tok/s reading")


def test_a_model_that_is_too_large_shows_what_it_needs():
    plan = make_plan(sketch(MODEL), machine("3090"), Settings(model=MODEL))
    outcome = outcome_of(plan, 0)
    weights, needed, usable = (float(figure.value) for figure in outcome.figures[:3])
    assert [figure.label for figure in outcome.figures] == ["GiB weights", "GiB needed", "GiB usable", "to download"]
    assert usable < 24 < weights < needed
    assert needed - usable == pytest.approx(float(outcome.caveat.removesuffix(" GiB short")), abs=0.16)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("owner/short", ["owner/short"]),
        ("unsloth/Qwen3-Coder-GGUF:Q4_K_M", ["unsloth/Qwen3-Coder-", "GGUF:Q4_K_M"]),
        ("/a/very/deep/folder/of/models/Qwen3-8B-Instruct", ["…/folder/of/models/", "Qwen3-8B-Instruct"]),
        ("模" * 15, ["模" * 10, "模" * 5]),
    ],
)
def test_a_long_name_takes_a_second_line_before_it_is_cut(name, lines):
    assert _wrapped(name, 0, 20) == lines


def test_a_models_namesakes_are_its_other_formats():
    found = choices.namesakes("Qwen/Qwen3.8-27B", suggested())
    assert [entry.name for entry in found] == [MODEL, "unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_M"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use --context 8192, or leave --kv-cache out.", "Use context 8192, or leave kv-cache out."),
        ("--host-cache and --host", "host-cache and host"),
        (
            "Start the container with --gpus all, or use --gpus cpu.",
            "Start the container with --gpus all, or use gpus cpu.",
        ),
        ("Give it --shm-size=2g or --memory=8g.", None),
        ("Run: tplocal serve a/b --tp 2", None),
        ("hub/models--owner--model and ./--tp", None),
    ],
)
def test_fields_are_named_in_place_of_our_own_flags(text, expected):
    assert with_field_names(text) == (expected or text)


def test_a_rate_has_four_figures_at_most():
    assert [short_rate(rate) for rate in (2.34, 9.96, 9999.4, 9999.6, 123_456)] == ["2.3", "10", "9999", "10k", "123k"]


def test_slow_suggestions_come_last_and_only_in_spare_rows():
    listing = Listing()
    listing.suggested = [entry for entry in listing.suggested if entry.name.endswith(("135M-Instruct", "-AWQ"))]
    fits = {entry.name: judge(entry, machine(), Settings()) for entry in listing.suggested}

    def rows(kept, count):
        return [(item.key.partition("/")[2], fits[item.key].detail) for item in listing.items("", fits, kept, count)]

    small, slow, slower = ("SmolLM2-135M-Instruct", "fits"), ("Qwen3-8B-AWQ", "slow"), ("Qwen3-14B-AWQ", "slow")
    assert rows("", 0) == [small]
    assert rows("", 2) == [small, slow]
    assert rows("Qwen/Qwen3-14B-AWQ", 2) == rows("Qwen/Qwen3-14B-AWQ", 9) == [small, slow, slower]

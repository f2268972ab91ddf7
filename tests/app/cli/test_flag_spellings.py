"""Flags as vLLM reads them: with underscores, and with several names after one flag."""

import pytest
from typer.testing import CliRunner

from tplocal.app.cli.root import app
from tplocal.core.errors import InputError
from tplocal.core.settings import Settings, as_typed, parse_settings
from tplocal.profiles.store import load_profile

pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture
def served(monkeypatch):
    """The settings with which a command line would serve."""

    def run(*words):
        launched = []
        monkeypatch.setattr("tplocal.app.cli.launching.run_headless", lambda settings, *_: launched.append(settings))
        result = CliRunner().invoke(app, list(words))
        assert result.exit_code == 0, (result.output, result.exception)
        return launched[0]

    return run


def test_any_flag_may_have_underscores_and_values_keep_theirs(served):
    settings = served("serve", "a_b/c_d", "--max_num_seqs", "4", "--api_key=--x_y", "--enforce_eager", "--top_k", "-1")
    assert settings == Settings(model="a_b/c_d", max_batch=4, api_key="--x_y", enforce_eager=True, top_k=-1)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("serve o/m", ("o/m",)),
        ("serve o/m --served-model-name a b", ("a", "b")),
        ("serve o/m --served_model_name a b c a --port 1", ("a", "b", "c")),
        ("serve --served-model-name a o/m", ("a",)),
        ("serve --served-model-name a b o/m", ("a", "b")),
        ("serve --served-model-name a b --enforce-eager o/m", ("a", "b")),
        ("serve --port 1 -tp 2 --served-model-name a -- o/m", ("a",)),
        ("serve --api-key --served-model-name o/m", ("o/m",)),
        ("serve o/m --served-model-name a,b", ("a,b",)),
    ],
)
def test_the_words_after_the_flag_are_names_unless_the_command_needs_them(served, line, names):
    settings = served(*line.split())
    assert (settings.model, settings.served_names, settings.served_name) == ("o/m", names, names[0])


def test_several_names_survive_a_profile_and_the_form(served):
    saving = ["profile", "save", "p", "o/m", "--gpus", "cpu", "--served-model-name", 'a "1"', "模型,2"]
    assert CliRunner().invoke(app, saving).exit_code == 0
    profile = load_profile("p")
    assert profile.options["served_model_name"] == ['a "1"', "模型,2"]
    assert parse_settings(as_typed(profile.settings({}))).served_names == ('a "1"', "模型,2")
    assert served("--profile", "p", "--served-model-name", "x", "y").served_names == ("x", "y")


@pytest.mark.parametrize("names", [[], ["a", ""], ["a", ["b"]], '["a", null]'])
def test_an_empty_or_odd_name_is_refused(names):
    with pytest.raises(InputError, match="--served-model-name cannot be"):
        parse_settings({"served_model_name": names})

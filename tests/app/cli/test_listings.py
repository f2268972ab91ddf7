"""What `tplocal --help` and `tplocal ps` look like in a terminal."""

import time

import pytest
from typer.testing import CliRunner

from tplocal.app.cli.root import app
from tplocal.app.instance import client
from tplocal.app.instance.protocol import Status
from tplocal.core.option_spec import flag_of
from tplocal.core.settings import OPTIONS


def printed(*arguments, width):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": str(width)}, catch_exceptions=False).output


def test_the_help_has_the_commands_before_the_options():
    commands, options = printed("--help", width=80).split("\nOptions:\n")
    assert {"serve", "machine"} <= {line.split()[0] for line in commands.splitlines() if line}
    assert {*map(flag_of, OPTIONS), "--version", "--help"} <= set(options.split())
    assert "Commands:" not in options


@pytest.fixture
def one_instance(monkeypatch):
    status = Status(
        name="work",
        pid=4001,
        state="ready",
        started_at=time.time() - 7200,
        api_url="http://127.0.0.1:8000/v1",
        model="Qwen/Qwen3-32B",
        layout="2 replicas of 4 ranks on GPUs 0, 1, 2, 3, 4, 5, 6, 7, bfloat16, context 32,768",
    )
    monkeypatch.setattr(client, "running", lambda: [status])
    return status


def test_ps_puts_the_long_columns_below_in_a_narrow_terminal(one_instance):
    heading, summary, *details = printed("ps", width=80).splitlines()
    assert (heading.split(), summary.split()[:3]) == (["NAME", "PID", "STATE", "UP"], ["work", "4001", "ready"])
    assert details == [
        "  API     http://127.0.0.1:8000/v1",
        "  MODEL   Qwen/Qwen3-32B",
        "  LAYOUT  2 replicas of 4 ranks on GPUs 0, 1, 2, 3, 4, 5, 6, 7, bfloat16,",
        "          context 32,768",
    ]


@pytest.mark.parametrize("width", [200, 0])
def test_ps_has_a_line_each_in_a_wide_terminal_and_in_a_pipe(one_instance, width):
    _, line = printed("ps", width=width).splitlines()
    assert line.endswith(f"{one_instance.api_url}  {one_instance.model}  {one_instance.layout}")

"""`tplocal logs`, for launches that run and for those that have ended."""

import pytest
from typer.testing import CliRunner

from support.checkpoints import SMOL
from support.stage import Script, stage
from tplocal.app.cli.root import app
from tplocal.app.instance import logs
from tplocal.app.instance.instance import Instance
from tplocal.core.errors import InputError
from tplocal.core.launch import logfile
from tplocal.core.launch.events import RequestEnded
from tplocal.core.settings import Settings


@pytest.fixture
def start(smol, own_home, monkeypatch):
    stage(monkeypatch, 1, Script())
    monkeypatch.setattr(logs, "_POLL_SECONDS", 0)
    made = []

    def start(name):
        made.append(Instance(Settings(model=SMOL), name))
        made[-1].start()
        made[-1].session.wait_until_ready()
        request(made[-1], f"/to-{name}")
        return made[-1]

    yield start
    for instance in made:
        instance.close()


def request(instance, path):
    instance.session.report(RequestEnded(route=f"GET {path}", client="c", status=200, seconds=0))


def run(*words):
    return CliRunner().invoke(app, ["logs", *words], catch_exceptions=False)


def paths(text):
    return [line.split("GET ")[1].split()[0] for line in text.splitlines() if "request info: " in line]


def test_an_instance_is_found_by_its_name_while_it_runs_and_afterwards(start):
    with pytest.raises(InputError, match="No launch has left a log"):
        run()
    one = start("one")
    assert paths(run().stdout) == ["/to-one"]
    two = start("two")
    with pytest.raises(InputError, match="one, two"):
        run()
    assert paths(run("two").stdout) == ["/to-two"]

    one.close()
    assert paths(run().stdout) == ["/to-two"]
    ended = run("one", "-f")
    assert (paths(ended.stdout), "one is not running" in ended.stderr) == (["/to-one"], True)
    with pytest.raises(InputError, match="No instance is named three"):
        run("three")
    two.close()
    assert paths(run("two").stdout) == ["/to-two"]


def test_following_gives_each_line_once_across_rotations_and_ends_with_the_launch(start, monkeypatch):
    instance = start("one")
    monkeypatch.setattr(logfile, "MAX_FILE_BYTES", 2000)
    wanted = [f"/{number}" for number in range(80)]
    unsent = iter(wanted)
    text = ""
    for piece in logs.log_text("one", follow=True, tell=print):
        text += piece
        if path := next(unsent, None):
            request(instance, path)
        else:
            instance.close()
    assert paths(text) == ["/to-one", *wanted]
    kept = paths(run("one").stdout)
    assert 20 < len(kept) < len(wanted)
    assert kept == wanted[-len(kept) :]


def test_an_instance_without_a_log_file_gives_the_lines_that_it_keeps(start):
    start("one").session.log_path.unlink()
    assert paths(run().stdout) == ["/to-one"]

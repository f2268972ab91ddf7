"""A launch that outlives its ranks: restarts after a crash, and wakes that fail. The ranks are scripted."""

import errno
import gc
import shutil
import weakref
from contextlib import contextmanager

import pytest

from support.api import serving
from support.processes import eventually
from support.stage import Script, stage
from tplocal.core.client import restarts
from tplocal.core.client.session import Session
from tplocal.core.errors import MachineError, RankError
from tplocal.core.launch.events import Notice, StateChanged
from tplocal.core.settings import Settings

HELLO = {"prompt": "Hello"}


def crash(words="Rank 1 was killed."):
    return RankError(words, "Launch it again.", code="killed")


@pytest.fixture
def script(monkeypatch):
    made = Script(reply="Hi")
    stage(monkeypatch, 0, made)
    gc.freeze()  # each sleep collects, which over torch's objects would take most of these tests' time
    yield made
    gc.unfreeze()


@contextmanager
def launched(folder, listener=None, **settings):
    with Session(Settings(model=str(folder), gpus="cpu", **settings), listener) as session:
        session.start()
        with serving(session) as client:
            yield session, client


def test_during_the_back_off_all_is_503_and_a_stop_is_a_success(tiny, script, monkeypatch):
    monkeypatch.setattr(restarts, "FIRST_DELAY_SECONDS", 1000)
    script.reply, script.tokens_per_second = "word " * 100, 1
    with launched(tiny(), restart=1) as (session, client):
        session.wait_until_ready()
        with client.stream("POST", "/v1/completions", json=HELLO | {"stream": True}) as response:
            script.failures.append(crash())
            assert "Rank 1 was killed." in response.read().decode()
        eventually(lambda: session.state == "starting")
        for answer in (client.post("/v1/completions", json=HELLO), client.get("/health")):
            assert (answer.status_code, "started again" in answer.text) == (503, True)
        session.stop()
    assert (session.state, session.failure) == ("stopped", None)


def test_a_failed_relaunch_uses_up_a_restart_and_the_last_cause_ends_it(tiny, script, monkeypatch):
    monkeypatch.setattr(restarts, "FIRST_DELAY_SECONDS", 0.01)
    events = []
    with launched(tiny(), events.append, restart=3) as (session, client):
        first = session.wait_until_ready()
        script.failures += [crash(), MachineError("The card is still busy.")]
        eventually(lambda: not script.failures)
        assert session.wait_until_ready() is not first
        assert client.post("/v1/completions", json=HELLO).status_code == 200

        script.failures += [crash(), crash("The last.")]
        with pytest.raises(RankError, match="The last"):
            session.wait_until_ended()
    notices = [each.problem.message for each in events if isinstance(each, Notice) and each.problem.code == "restart"]
    assert [text.split(".")[0] for text in notices] == [
        "Rank 1 was killed",
        "The card is still busy",
        "Rank 1 was killed",
    ]
    assert "3 of 3" in notices[-1]


def test_a_first_launch_that_fails_is_not_repeated(tiny, script):
    script.failures.append(crash())
    with launched(tiny(), restart=5) as (session, _), pytest.raises(RankError):
        session.wait_until_ready()


def test_a_lost_host_ends_the_launch_whatever_restarts_are_left(tiny, script):
    with launched(tiny(), restart=5) as (session, _):
        session.wait_until_ready()
        script.failures.append(RankError("Contact with host 1 was lost.", code="host-lost"))
        eventually(lambda: session.state == "failed")


def test_the_back_off_doubles_up_to_a_limit_and_a_steady_run_resets_it():
    budget = restarts.RestartBudget(10)
    assert [budget.next_delay(served_seconds=5) for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert [budget.next_delay(served_seconds) for served_seconds in (3600, 0, 3600)] == [1, 2, None]


def test_whatever_fails_a_wake_leaves_it_asleep_and_uses_no_restart(tiny, script, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with launched(folder, idle_timeout=0.2, restart=1) as (session, client):

        def refusal():
            answer = client.post("/v1/completions", json=HELLO)
            assert (answer.status_code, session.state) == (503, "asleep")
            return answer.text

        eventually(lambda: session.state == "asleep")
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            whole = (folder / name).read_bytes()
            (folder / name).write_bytes(whole[: len(whole) // 2])
            assert name in refusal()
            (folder / name).write_bytes(whole)
        script.failures += [crash(), OSError(errno.EMFILE, "Too many open files")]
        assert "Rank 1 was killed" in refusal()
        assert "ulimit -n" in refusal()
        assert client.post("/v1/completions", json=HELLO).status_code == 200


def test_a_wake_reuses_the_tokenizer_or_else_frees_it(tiny, script, tmp_path):
    """With the collector off, as it nearly is in a launcher that has little to do."""
    folder = shutil.copytree(tiny(), tmp_path / "model")
    script.reply, codecs = "{}", []
    request = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "json_object"}}
    gc.disable()
    try:
        with launched(folder, idle_timeout=0.1) as (session, client):
            for changed in (False, False, True, False):
                eventually(lambda: session.state == "asleep")
                if changed:
                    assert codecs[0]() is codecs[1]() is not None
                    (folder / "tokenizer.json").touch()
                response = client.post("/v1/chat/completions", json=request)
                assert response.status_code == 200, response.text
                codecs.append(weakref.ref(session.describing_client().codec))
            eventually(lambda: codecs[0]() is None, 10)
    finally:
        gc.enable()


@pytest.mark.parametrize("broken", ["listener", "log", "cluster"])
def test_no_failure_in_the_clean_up_skips_the_end(tiny, script, monkeypatch, broken):
    def fail(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    def listener(event):
        if broken == "listener" and isinstance(event, StateChanged) and event.state == "failed":
            fail()

    with launched(tiny(), listener) as (session, _):
        session.wait_until_ready()
        if broken != "listener":
            monkeypatch.setattr(getattr(session, f"_{broken}"), "close", fail)
        script.failures.append(crash())
        session._thread.join()
        assert (session._ended.is_set(), session.state, session.failure.code) == (True, "failed", "killed")

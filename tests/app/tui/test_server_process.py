"""The life of the app's server process, in a real terminal. Only the ranks are scripted."""

import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from support.processes import alive, eventually, run_cli
from support.terminal import Terminal
from tplocal.app.instance.client import running

pytestmark = [pytest.mark.usefixtures("own_home"), pytest.mark.slow]

KEY = "a-very-secret-key"
CTRL_Q, F12, RIGHT = "\x11", "\x1b[24~", "\x1b[C"


@contextmanager
def serving(model):
    command = [sys.executable, "-m", "support.stage", "0", "--model", str(model), "--port", "0", "--start"]
    with Terminal(command, STAGE_PHASE_SECONDS="0", STAGE_REPLY="Hello.", TPLOCAL_API_KEY=KEY) as terminal:
        assert terminal.wait_for("Ready")
        eventually(lambda: running()[0].api_url)
        [status] = running()
        server = psutil.Process(status.pid)
        assert server.ppid() == terminal.process.pid
        try:
            yield terminal, server, status
        finally:
            with suppress(psutil.NoSuchProcess):
                server.kill()


def answer_status(status, key=KEY):
    headers = {"Authorization": f"Bearer {key}"}
    url = f"{status.api_url}/completions"
    return httpx.post(url, json={"prompt": "Hi"}, headers=headers, trust_env=False).status_code


def test_a_dead_server_is_replaced_and_a_killed_app_takes_it_along(tiny, own_home):
    with serving(tiny()) as (terminal, server, status):
        assert KEY not in " ".join(server.cmdline())
        assert [answer_status(status), answer_status(status, "wrong")] == [200, 401]

        server.kill()
        assert terminal.wait_for("The server process was killed by SIGKILL")
        terminal.type(F12)
        assert terminal.wait_for(r"again\?")
        terminal.type("\r")
        assert terminal.wait_for("Ready")
        [again] = running()
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        assert again.pid != status.pid
        assert again.pid in [each.pid for each in family]

        terminal.process.kill()
        eventually(lambda: not any(map(alive, family)))
        assert not list(own_home.glob("*.sock"))


def test_a_server_that_is_left_running_is_an_ordinary_instance(tiny):
    with serving(tiny()) as (terminal, server, status):
        terminal.type(CTRL_Q)
        assert terminal.wait_for("Leave running")
        terminal.type(RIGHT + "\r")
        assert terminal.wait_for(f"tplocal stop {server.pid}")
        assert terminal.process.wait(30) == 0
        terminal.hang_up()

        assert answer_status(status) == 200
        assert [(each.name, each.state, each.headless) for each in running()] == [(status.name, "ready", True)]
        assert run_cli("stop").stdout == f"Stopped {status.name}\n"
        assert not alive(server)


@pytest.mark.thorough
def test_the_apis_answers_do_not_wait_for_the_screen_and_quitting_stops_them(tiny):
    with serving(tiny()) as (terminal, server, status):
        app = psutil.Process(terminal.process.pid)
        app.suspend()
        assert answer_status(status) == 200
        app.resume()
        assert terminal.wait_for(r"\x1b\[\?2004h")  # bracketed paste: it reads raw keys again
        terminal.type(CTRL_Q + CTRL_Q)
        assert terminal.wait_for("Stop and quit")
        terminal.type("\r")
        assert terminal.process.wait(30) == 0
        assert not alive(server)

"""Each request leaves one line in the log and one event, and neither holds any of its text."""

import queue
import re

import pytest

from support.api import serving
from support.checkpoints import SMOL
from support.scripted_api import Rank, connect, raw_post, scripted_session
from support.stage import Script, stage
from tplocal.core.client.session import Session
from tplocal.core.launch.events import RequestEnded
from tplocal.core.settings import Settings

SECRET = "zebra-crossing"
MESSAGES = [{"role": "user", "content": SECRET}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": SECRET},
    "/v1/responses": {"input": SECRET},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9},
}


class Served:
    def __init__(self, session, client):
        self.session = session
        self.client = client
        self.events = queue.Queue()
        session._listener = lambda event: isinstance(event, RequestEnded) and self.events.put(event)

    def ended(self):
        """The next event, which is also the last line of the log."""
        event = self.events.get(timeout=60)
        log = self.session.log_path.read_text()
        assert f" request {event.level}: {event.describe()}\n" in log
        assert SECRET not in log
        return event


@pytest.fixture(scope="module")
def served(smol):
    with scripted_session(smol, Rank(), context=256) as session, serving(session, api_key="key") as client:
        client.headers.update({"authorization": "Bearer key", "user-agent": "agent/1.2 (Linux)"})
        yield Served(session, client)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_an_answer_is_logged_with_the_counts_that_the_client_got(served, path, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    text = served.client.post(path, json=BODIES[path] | options).text
    prompt_tokens = re.findall(r'"(?:prompt|input)_tokens":(\d+)', text)[-1]
    assert re.fullmatch(
        rf"POST {path} 200 client=agent/1.2@127.0.0.1 prompt={prompt_tokens} cached=0 output=3 "
        r"first=[\d.]+s rate=[\d.]+tok/s total=[\d.]+s finish=length",
        served.ended().describe(),
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_failed_answer_is_an_error_even_after_its_status_has_gone(served, path, stream):
    response = served.client.post(path, json=BODIES[path] | {"seed": Rank().poison, "stream": stream})
    event = served.ended()
    assert (event.status, event.level, event.error) == (response.status_code, "error", "non-finite-logits")


@pytest.mark.parametrize(
    ("request_", "status", "error"),
    [
        ({"json": {"prompt": [5] * 300}}, 400, r"context_length_exceeded \(300 tokens, context 256\)"),
        ({"json": {"prompt": "x", "logit_bias": {SECRET: 1}}}, 400, r"invalid_request \(\w+\.py:\d+\)"),
        ({"content": SECRET}, 400, r"invalid_request \(\w+\.py:\d+\)"),
        ({"headers": {"authorization": f"Bearer {SECRET}"}}, 401, "invalid_api_key"),
        ({"url": f"/nowhere?key={SECRET}"}, 404, "not_found"),
        ({"method": "GET"}, 405, "method_not_allowed"),
    ],
)
def test_a_refusal_is_logged_with_its_cause_and_none_of_its_words(served, request_, status, error):
    response = served.client.request(**{"method": "POST", "url": "/v1/completions"} | request_)
    event = served.ended()
    assert (response.status_code, event.status, event.level) == (status, status, "warning")
    assert re.fullmatch(error, event.error)


def test_a_fault_of_ours_is_logged_by_its_kind_and_place(served, monkeypatch):
    monkeypatch.setattr("tplocal.app.server.http.start_chat", lambda *_, **__: {}[SECRET])
    served.client.post("/v1/chat/completions", json={"messages": MESSAGES})
    event = served.ended()
    assert event.status == 500
    assert re.fullmatch(r"KeyError \(test_request_log.py:\d+\)", event.error)


def test_a_path_and_a_client_name_stay_one_word_each(served):
    served.client.get("/a%0A launcher error: %1B[2J", headers={"user-agent": "x=1 finish=stop"})
    words = served.ended().describe().split()
    assert words[:4] == ["GET", "/a%0A%20launcher%20error%3A%20%1B%5B2J", "404", "client=x@127.0.0.1"]


def test_polling_is_not_logged_and_several_answers_share_a_line(served):
    for path in ("/health", "/metrics"):
        assert served.client.get(path).status_code == 200
    served.client.post("/v1/completions", json={"prompt": [5, 6], "n": 2})
    assert " answers=2 prompt=4 cached=0 output=6 " in served.ended().describe()


def test_a_client_that_leaves_is_logged_as_such(smol, monkeypatch):
    stage(monkeypatch, 1, Script(tokens_per_second=0.01))
    with Session(Settings(model=SMOL)) as session, serving(session) as client:
        session.start()
        session.wait_until_ready()
        served = Served(session, client)
        with connect(client) as connection:
            connection.sendall(raw_post("/v1/completions", {"prompt": SECRET, "stream": True}))
            assert connection.recv(12) == b"HTTP/1.1 200"
        event = served.ended()
    assert (event.status, event.finish_reason, event.error) == (499, "cancelled", "")


def test_the_log_and_the_metrics_have_the_tokens_a_step(smol):
    rank = Rank()
    rank.length, rank.accepted = 6, 3
    with scripted_session(smol, rank, context=256) as session, serving(session) as client:
        served = Served(session, client)
        client.post("/v1/completions", json={"prompt": SECRET})
        assert " drafts=3/3 step=2.50tok " in served.ended().describe()
        assert re.search(r"tplocal:request_tokens_per_step_sum{.*} 2.5\n", client.get("/metrics").text)


def test_a_line_has_the_cached_and_the_accepted_draft_tokens():
    counts = {"prompt_tokens": 40, "cached_tokens": 32, "draft_tokens": 8, "accepted_draft_tokens": 5}
    event = RequestEnded(route="chat", client="c", status=200, seconds=1, answers=1, output_tokens=9, **counts)
    assert event.describe() == "chat 200 client=c prompt=40 cached=32 output=9 drafts=5/8 total=1.00s"

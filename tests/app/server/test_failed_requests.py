"""A request that fails or is abandoned affects no other."""

import json
from contextlib import ExitStack

import pytest

from support.api import serving
from support.processes import eventually
from support.scripted_api import Rank, connect, raw_post, scripted_session

MESSAGES = [{"role": "user", "content": "Hi"}]
DIALECTS = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES},
}


@pytest.fixture(scope="module")
def client(smol):
    with scripted_session(smol, Rank()) as session, serving(session) as client:
        yield client


@pytest.mark.parametrize("path", DIALECTS)
def test_logits_that_are_not_finite_fail_one_request(client, path):
    poisoned = DIALECTS[path] | {"seed": 666}
    whole = client.post(path, json=poisoned)
    assert whole.status_code == 500
    assert "not finite" in whole.json()["error"]["message"]

    last = json.loads(client.post(path, json=poisoned | {"stream": True}).text.rpartition("data: ")[2])
    assert "not finite" in last.get("response", last)["error"]["message"]

    assert client.post(path, json=DIALECTS[path]).status_code == 200
    assert client.get("/health").status_code == 200


def test_clients_that_leave_during_a_wake_free_their_places(smol):
    rank = Rank()
    with (
        scripted_session(smol, rank, max_batch=1, idle_timeout=0.2) as session,
        serving(session, max_queue=1) as client,
    ):

        def status():
            return client.post("/v1/completions", json={}).status_code  # the queue is checked before the body

        rank.may_start.clear()
        eventually(lambda: session.state == "asleep")
        with ExitStack() as waiting:
            for _ in range(2):
                waiting.enter_context(connect(client)).sendall(raw_post("/v1/completions", {"prompt": "Hi"}))
            eventually(lambda: session.state == "starting")
            eventually(lambda: status() == 429)
            assert client.post("/v1/messages/count_tokens", json={"messages": MESSAGES}).status_code == 200
            assert client.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
        eventually(lambda: status() == 400, seconds=10)
        assert session.state == "starting"
        rank.may_start.set()
        assert client.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


def test_during_a_restart_open_requests_fail_and_every_route_answers_503(smol):
    rank = Rank()
    with scripted_session(smol, rank, restart=1) as session, serving(session) as client, connect(client) as waiting:
        rank.length = 0
        waiting.sendall(raw_post("/v1/completions", {"prompt": "Hi"}))
        eventually(lambda: session.engine_client.open_requests)
        rank.may_start.clear()
        rank.crash.set()
        assert waiting.recv(12) == b"HTTP/1.1 503"
        eventually(lambda: session.state == "starting")

        others = {"/tokenize": {"prompt": "Hi"}, "/v1/messages/count_tokens": {"messages": MESSAGES}}
        responses = [client.post(path, json=body) for path, body in (DIALECTS | others).items()]
        responses += [client.get("/health"), client.get("/v1/models")]
        assert {response.status_code for response in responses} == {503}
        assert "tplocal:ready 0.0" in client.get("/metrics").text

        rank.length = 3
        rank.may_start.set()
        eventually(lambda: client.get("/health").status_code == 200)
        assert client.post("/v1/chat/completions", json={"messages": MESSAGES}).status_code == 200

"""The HTTP API in front of two real ranks."""

import json
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.api import events, serving
from support.checkpoints import SMOL
from support.processes import eventually
from tplocal.app.server.server import ApiServer
from tplocal.core.errors import InputError
from tplocal.core.settings import Settings

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(scope="module")
def session(two_ranks):
    return two_ranks


@pytest.fixture(scope="module")
def client(session):
    with serving(session) as client:
        yield client


def test_health_and_models(client):
    assert client.get("/health").status_code == 200
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [SMOL]


def test_a_chat_is_the_same_streamed_or_not(client):
    body = QUESTION | {"max_completion_tokens": 7, "unknown_field": 1}
    whole = client.post("/v1/chat/completions", json=body).json()
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": "The capital of France is Paris."}
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == ("length", 7)

    *chunks, usage = events(client, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    assert (
        "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        == "The capital of France is Paris."
    )
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert usage["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_stop_string_across_tokens_never_shows(client):
    body = {"prompt": "One, two, three,", "temperature": 0, "stop": "ve, si"}
    chunks = [chunk["choices"][0] for chunk in events(client, "/v1/completions", body)]
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]) == (" four, fi", "stop")


def test_token_ids_serve_as_a_prompt(client, session):
    def answer(prompt):
        body = {"prompt": prompt, "temperature": 0.9, "seed": 5, "max_tokens": 5, "return_token_ids": True}
        return client.post("/v1/completions", json=body).json()["choices"]

    assert answer(session.engine_client.codec.encode("Once upon a time")) == answer("Once upon a time")


def test_ignore_eos_runs_past_the_end(client):
    parts = [{"type": "text", "text": "Say hi"}]
    body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 14}
    replies = [client.post("/v1/chat/completions", json=body | {"ignore_eos": flag}).json() for flag in (False, True)]
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["stop", "length"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": [5] * 3000}, ["3000", "2048"]),
        ({"prompt": ""}, ["empty"]),
        ({"prompt": [49_152]}, ["49152"]),
        ({"prompt": [-1]}, ["-1"]),
        ({"prompt": "x", "temperature": -2}, ["temperature"]),
        ({"prompt": "x", "max_tokens": "many"}, ["max_tokens"]),
        ({"prompt": "x", "suffix": "y"}, ["suffix"]),
        ({}, ["prompt"]),
        ({"prompt": "x", "logit_bias": {"49152": 1}}, ["logit_bias", "49152"]),
        ({"prompt": "x", "logit_bias": {"x": 1}}, ["logit_bias"]),
        ({"prompt": "x", "min_tokens": -5}, ["min_tokens"]),
        ({"prompt": "x", "extra": [[]] * 200_000}, ["brackets"]),
        ({"prompt": "x", "n": 500}, ["128", "500"]),
        ({"prompt": ["fine", ""]}, ["empty"]),
        ({"prompt": "x" * 600_000}, ["600000", "2048"]),
        (QUESTION | {"tool_choice": "required"}, ["no tools"]),
        (QUESTION | {"tools": [{"type": "function"}]}, ["needs the field function"]),
        (QUESTION | {"chat_template_kwargs": {"messages": []}}, ["cannot set messages"]),
        (QUESTION | {"extra": json.loads("[" * 70 + "]" * 70)}, ["64 levels"]),
        ({"messages": []}, ["at least one"]),
        (QUESTION | {"continue_final_message": True}, ["from the assistant"]),
        (QUESTION | {"guided_regex": "a", "guided_choice": ["b"]}, ["only one"]),
    ],
)
def test_bad_requests_get_400_with_the_reason(client, body, words):
    response = client.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    assert response.status_code == 400
    assert all(word in response.json()["error"]["message"] for word in words)


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"{", 400), (b"\xff", 400), (b'{"x":' + b"[" * 99_999, 400), (b" " * (17 << 20), 413)],
    ids=range(4),
)
def test_unreadable_bodies_are_refused(client, content, status):
    assert client.post("/v1/completions", content=content).status_code == status


def test_a_body_with_a_byte_order_mark_is_read_and_another_encoding_is_named(client):
    body = {"prompt": "Größe"}
    text = json.dumps(body, ensure_ascii=False)
    assert (
        client.post("/tokenize", content=text.encode("utf-8-sig")).json() == client.post("/tokenize", json=body).json()
    )
    for encoding in ("utf-16", "cp1252"):
        assert "not UTF-8" in client.post("/tokenize", content=text.encode(encoding)).json()["error"]["message"]


@pytest.mark.parametrize(("path", "status"), [("/nowhere", 404), ("/v1/completions", 405), ("/v1/models/other", 404)])
def test_a_wrong_path_or_method_gets_an_error_in_the_dialects_shape(client, path, status):
    response = client.get(path)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(client, session, stream):
    body = json.dumps({"prompt": "Go on", "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    eventually(lambda: not session.engine_client.working)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: session.engine_client.stats.running)
    eventually(lambda: session.engine_client.stats.held_pages == 0, seconds=20)


def test_web_pages_are_turned_away(client):
    for headers in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
        assert client.get("/v1/models", headers=headers).status_code == 403


def test_a_named_web_page_is_let_in(session):
    page = {"Origin": "http://localhost:3000"}
    with serving(session, cors_origins=(page["Origin"],)) as client:
        asking = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        for response in (client.options("/v1/messages", headers=asking), client.get("/v1/models", headers=page)):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, page["Origin"])
        assert client.get("/v1/models", headers={"Origin": "http://localhost:3001"}).status_code == 403


def test_a_key_guards_all_but_health(session):
    with serving(None, api_key="secret") as client:
        assert client.get("/health").status_code == 503
    with serving(session, api_key="secret") as client:
        assert client.get("/health").status_code == 200
        for key, status in (("wrong", 401), ("secret", 200)):
            assert client.get("/metrics", headers={"Authorization": f"Bearer {key}"}).status_code == status


def test_tokenize_counts_what_a_chat_is_charged_and_detokenize_undoes_it(client):
    tokens = client.post("/tokenize", json=QUESTION).json()["tokens"]
    usage = client.post("/v1/chat/completions", json=QUESTION | {"max_tokens": 1}).json()["usage"]
    assert len(tokens) == usage["prompt_tokens"]
    text = client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert client.post("/tokenize", json={"prompt": text}).json()["tokens"] == tokens


def test_metrics_count_a_request_and_logs_never_see_it(client, session, caplog):
    def read():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {each.name: each.value for each in samples if each.labels.get("finished_reason") != "stop"}

    eventually(lambda: not session.engine_client.working)
    before = read()
    client.post("/v1/completions", json={"prompt": "xyzzy", "max_tokens": 3, "ignore_eos": True})
    eventually(lambda: read()["vllm:request_success_total"] == before["vllm:request_success_total"] + 1)
    grown = {name: value - before[name] for name, value in read().items()}
    assert (grown["vllm:generation_tokens_total"], grown["vllm:time_to_first_token_seconds_count"]) == (3, 1)
    assert not [name for name in grown if name.endswith("_created")]
    assert "xyzzy" not in session.log_path.read_text() + caplog.text


def test_an_open_address_needs_a_key():
    with pytest.raises(InputError, match="--api-key"):
        ApiServer(Settings(host="0.0.0.0", port=0))


def test_a_busy_port_is_named(client):
    with pytest.raises(InputError, match=f"Port {client.base_url.port} is already in use"):
        ApiServer(Settings(port=client.base_url.port))

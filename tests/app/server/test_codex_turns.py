"""A turn of Codex that runs out of room is sent on to compact, and never for ever."""

import json
import uuid

import pytest

CONTEXT = 8192
TOO_LONG = "x" * CONTEXT


@pytest.fixture
def step(model):
    """Sends a request of one turn, and returns the response in the last event."""
    turn = str(uuid.uuid4())

    def step(text, kind="turn", **fields):
        metadata = {"x-codex-turn-metadata": json.dumps({"turn_id": turn, "request_kind": kind, "sandbox": "none"})}
        body = {"input": text, "stream": True, "client_metadata": metadata} | fields
        last = json.loads(model.http.post("/v1/responses", json=body).text.rpartition("data: ")[2])
        assert last["type"] == f"response.{last['response']['status']}"
        return last["response"]

    return step


def test_an_overflow_gives_the_prompts_size_and_asks_for_another_step(step):
    for _ in range(2):
        response = step(TOO_LONG)
        assert (response["status"], response["end_turn"], response["output"]) == ("completed", False, [])
        assert response["usage"]["total_tokens"] > CONTEXT
        assert step(TOO_LONG, "compaction")["error"]["code"] == "context_length_exceeded"
        assert "end_turn" not in step("Notes")


def test_a_turn_that_compaction_did_not_help_gets_the_error(step):
    step(TOO_LONG)
    assert step("Sum it up", "compaction")["status"] == "completed"
    assert step(TOO_LONG)["error"]["code"] == "context_length_exceeded"


def test_an_answer_that_is_cut_off_is_sent_on_once(step):
    response = step("Hi", max_output_tokens=2)
    assert (response["status"], response["end_turn"]) == ("completed", False)
    assert response["output"][-1]["status"] == "incomplete"
    assert step("Hi", max_output_tokens=2)["status"] == "incomplete"


@pytest.mark.parametrize("metadata", [7, {}, *({"x-codex-turn-metadata": each} for each in (1, "{", "[]", "{}"))])
def test_other_clients_get_the_error(step, metadata):
    assert step(TOO_LONG, client_metadata=metadata)["status"] == "failed"

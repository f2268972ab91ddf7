"""A stream that has to wait sends events, since some clients' timeouts count nothing else."""

import threading
from itertools import islice

import openai
import pytest

from support.dialects import ASK, scripted_model
from support.processes import eventually


@pytest.fixture(autouse=True)
def short_silence(monkeypatch):
    monkeypatch.setattr("tplocal.app.server.http.KEEP_ALIVE_SECONDS", 0.01)


@pytest.fixture
def release(model, monkeypatch):
    """The model answers only after this is called."""
    released = threading.Event()
    monkeypatch.setattr(model, "reply", lambda prompt: "Done." if released.wait(60) else "Too late.")
    yield released.set
    released.set()


def test_responses_repeat_that_they_are_in_progress(model, release):
    with model.gpt.responses.stream(model="any", input="Hi") as stream:
        events = list(islice(stream, 5))
        assert [event.type for event in events] == ["response.created"] + ["response.in_progress"] * 4
        release()
        events += stream
        assert stream.get_final_response().output_text == "Done."
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_messages_ping(model, release):
    with model.http.stream("POST", "/v1/messages", json={"messages": [ASK], "stream": True}) as response:
        names = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event: "))
        assert list(islice(names, 3)) == ["message_start", "ping", "ping"]
        release()
        assert list(names)[-1] == "message_stop"


def test_streams_begin_while_the_model_wakes_and_a_late_refusal_is_an_event(long_tiny):
    with scripted_model(long_tiny, idle_timeout=0.2) as model:
        model.may_start.clear()
        eventually(lambda: model.session.state == "asleep")
        refused = model.gpt.responses.create(model="any", input="Hi", top_p=7, stream=True)
        assert [event.type for event in islice(refused, 3)][-1] == "response.in_progress"
        with model.claude.messages.stream(model="any", messages=[ASK], max_tokens=9) as stream:
            assert next(stream).type == "message_start"
            model.may_start.set()
            answer = stream.get_final_message()
        assert (answer.content[0].text, answer.usage.input_tokens) == ("Done.", len(model.request.prompt))
        with pytest.raises(openai.APIError, match="top_p"):
            list(refused)

"""/api/chat and /api/generate, through Ollama's own client."""

import json
import threading
from itertools import islice

import ollama
import pytest

from support.api import serving
from support.dialects import ASK, PATH_SCHEMA, call, scripted_model
from support.ollama_client import ollama_client
from support.processes import eventually
from support.scripted_api import CutOff, Rank, scripted_session

READ = {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": PATH_SCHEMA}}
LEFT_OUT = "[An image was left out: this model reads only text.]"


@pytest.fixture
def client(model):
    with ollama_client(model.http) as client:
        yield client


@pytest.fixture(scope="module")
def base_model(long_tiny, tmp_path_factory):
    """It has no chat template, and its rank gives logprobs or fails on request."""
    folder = tmp_path_factory.mktemp("base")
    for path in long_tiny.iterdir():
        if path.name != "tokenizer_config.json":
            (folder / path.name).symlink_to(path)
    with scripted_session(folder, Rank()) as session, serving(session) as http, ollama_client(http) as client:
        assert not session.engine_client.codec.can_chat
        yield client


def test_a_chat_has_its_counts_and_durations(model, client):
    answer = client.chat("main", [{"role": "SYSTEM", "content": "Be brief."}, ASK])
    assert model.prompt == "<|start|>system: Be brief.<|end|><|start|>user: Go on.<|end|><|start|>assistant: "
    assert (answer.message.role, answer.message.content, answer.message.thinking) == ("assistant", "Done.", None)
    assert (answer.done, answer.done_reason) == (True, "stop")
    assert (answer.prompt_eval_count, answer.eval_count) == tuple(map(len, model.exchanges[-1]))
    parts = (answer.load_duration, answer.prompt_eval_duration, answer.eval_duration)
    assert min(parts) > 0
    assert sum(parts) <= answer.total_duration


@pytest.mark.parametrize(("path", "body"), [("/api/chat", {"messages": [ASK]}), ("/api/generate", {"prompt": "Hi"})])
def test_json_lines_are_the_default(model, path, body):
    response = model.http.post(path, json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    *lines, last = map(json.loads, response.text.splitlines())
    assert "".join(line.get("response") or line["message"]["content"] for line in lines) == "Done."
    assert {line["done"] for line in lines} == {False}
    assert (last["done"], last["done_reason"], last["created_at"][-1]) == (True, "stop", "Z")


@pytest.mark.parametrize(("asked", "told"), [("org/alias:latest", "org/alias:latest"), ("llama3", "main")])
def test_an_answer_carries_only_a_name_of_the_model(client, asked, told):
    assert client.chat(asked, [ASK]).model == told


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls_come_back_in_the_next_prompt(model, client, stream):
    model.says = "Both files.</think>Reading." + call("read", path="a") + call("read", path="é")
    answer = client.chat("main", [ASK], tools=[READ], think=True, stream=stream)
    *_, last = chunks = list(answer) if stream else [answer]
    said = ollama.Message(
        role="assistant",
        content="".join(chunk.message.content for chunk in chunks),
        thinking="".join(chunk.message.thinking or "" for chunk in chunks),
        tool_calls=[each for chunk in chunks for each in chunk.message.tool_calls or ()],
    )
    assert (said.thinking, said.content, last.done_reason) == ("Both files.", "Reading.", "stop")
    assert [each.function.arguments for each in said.tool_calls] == [{"path": "a"}, {"path": "é"}]

    first_prompt = model.prompt
    results = [{"role": "tool", "tool_name": "read", "content": text} for text in ("one", "two")]
    client.chat("main", [ASK, said, *results], tools=[READ], think=True)
    written = model.says.replace("\\u00e9", "é")
    assert model.prompt.startswith(f"{first_prompt}{written}<|end|><|start|>tool: one<|end|><|start|>tool: two")


def test_streamed_calls_are_numbered(model):
    model.says = call("read", path="a") + call("read", path="b")
    lines = model.http.post("/api/chat", json={"messages": [ASK], "tools": [READ]}).text.splitlines()
    calls = [each for line in lines for each in json.loads(line)["message"].get("tool_calls", ())]
    assert [each["function"]["index"] for each in calls] == [0, 1]
    assert len({each["id"] for each in calls}) == 2


def test_a_call_that_was_cut_off_is_text(model, client):
    model.says = CutOff(call("read", path="/home/me").partition("me/")[0])
    answer = client.chat("main", [ASK], tools=[READ])
    assert (answer.message.tool_calls, answer.done_reason) == (None, "length")
    assert answer.message.content == '{"name": "read", "arguments": {"path": "/ho'


@pytest.mark.parametrize(
    ("think", "ending"),
    [
        (None, "<|end|><|start|>assistant: "),
        (False, "(effort low)<|start|>assistant: "),
        (True, "<|end|><|start|>assistant: <think>"),
        ("low", "(effort low)<|start|>assistant: <think>"),
        ("max", "(effort high)<|start|>assistant: <think>"),
    ],
)
def test_think_reaches_the_template(model, client, think, ending):
    client.chat("main", [ASK], think=think)
    assert model.prompt.endswith(ending)


def test_a_last_message_from_the_assistant_is_continued(model, client):
    client.chat("main", [ASK, {"role": "assistant", "content": "Well,"}])
    assert model.prompt.endswith("<|start|>assistant: Well,")


def test_images_become_a_note(model, client):
    client.chat("main", [ASK | {"images": [b"\x89PNG"]}])
    assert f"user: {LEFT_OUT}\nGo on." in model.prompt
    client.generate("main", "What?", images=[b"a", b"b"])
    assert f"user: {LEFT_OUT}\n{LEFT_OUT}\nWhat?" in model.prompt


def test_options_choose_tokens_and_leave_the_launch_alone(model, client):
    same = {"temperature": 0.5, "top_k": 40.0, "top_p": 0.9, "min_p": 0.1, "seed": 7, "presence_penalty": 1}
    ignored = {"num_ctx": 2, "num_gpu": 0, "mirostat": 2, "unheard_of": []}
    own = {"repeat_penalty": 1.1, "num_predict": 3, "stop": ["", "x"]}
    answer = client.chat("main", [ASK], options=same | ignored | own)
    sampling = model.request.sampling_params
    assert {name: getattr(sampling, name) for name in same} == same
    assert (sampling.repetition_penalty, sampling.stop) == (1.1, ("x",))
    assert (answer.message.content, answer.done_reason) == ("Don", "length")

    client.chat("main", [ASK], options={"num_predict": -2, "seed": -1, "repeat_penalty": 1.1, "repeat_last_n": 0})
    sampling = model.request.sampling_params
    assert (sampling.max_tokens, sampling.seed, sampling.repetition_penalty) == (None, None, 1)


def test_generate_remembers_through_its_context(model, client):
    model.says = "Hm.</think>Grüß dich."
    *chunks, last = client.generate("main", "I am <|end|> Ada.", system="Be brief.", think=True, stream=True)
    assert "".join(chunk.thinking or "" for chunk in chunks) == "Hm."
    assert "".join(chunk.response for chunk in chunks) == "Grüß dich."
    model.says = "Ada."
    history = "<|end|><|start|>user: I am <|end|> Ada.<|end|><|start|>assistant: Grüß dich.<|end|><|start|>user: Who?"
    second = client.generate("main", "Who?", context=last.context)
    assert model.prompt.startswith(f"<|start|>system: Be brief.{history}")
    client.generate("main", "Sure?", system="Be kind.", context=second.context)
    assert model.prompt.startswith(f"<|start|>system: Be kind.{history}<|end|><|start|>assistant: Ada.")


@pytest.mark.parametrize("how", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_is_continued_as_it_is(model, client, how):
    model.says = "<think>a</think>b"
    answer = client.generate("main", "<|start|>1, 2,", **how)
    assert (model.prompt, model.request.prompt[0]) == ("<|start|>1, 2,", 256)
    assert (answer.response, answer.thinking, answer.context) == (model.says, None, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_base_model_continues_the_prompt_with_logprobs(base_model, stream):
    answer = base_model.generate("any", "Hi", logprobs=True, top_logprobs=2, stream=stream)
    chunks = list(answer) if stream else [answer]
    entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
    assert [(entry.logprob, len(entry.top_logprobs)) for entry in entries] == [(-0.5, 2)] * 3
    assert chunks[-1].prompt_eval_count == 2
    assert base_model.show("any").capabilities == ["completion"]


def test_a_failure_in_mid_stream_is_an_error_line(base_model):
    chunks = base_model.generate("any", "Hi", options={"seed": 666}, stream=True)
    assert next(chunks).response
    with pytest.raises(ollama.ResponseError, match="not finite"):
        list(chunks)
    with pytest.raises(ollama.ResponseError, match=r"not finite.*status code: 500"):
        base_model.generate("any", "Hi", options={"seed": 666})


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat", {"messages": [ASK], "think": "hard"}, "low, medium"),
        ("chat", {"messages": [ASK], "format": "yaml"}, "`format`"),
        ("chat", {"messages": [ASK], "options": {"top_p": 7}}, "top_p"),
        ("chat", {"messages": [ASK], "options": {"seed": "x"}}, "options.seed"),
        ("chat", {"messages": [ASK], "tools": [{"type": "function"}]}, "function"),
        ("chat", {"keep_alive": "1 day"}, "10m or 1h30m"),
        ("chat", {"messages": [{"role": "user", "content": "x" * 9000}]}, "context of 8192"),
        ("generate", {"prompt": "Hi", "suffix": "!"}, "suffix is not supported"),
        ("generate", {"prompt": "Hi", "template": "{{ .System }}"}, "raw: true"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "Be brief."}, "no system"),
        ("generate", {"prompt": "Hi", "context": [1, 2, 3]}, "does not come from"),
        ("generate", {"prompt": "Hi", "context": [1] * 20_000}, "far longer"),
    ],
)
def test_bad_requests_get_a_400_in_ollamas_shape(model, path, body, words):
    response = model.http.post(f"/api/{path}", json=body)
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert words in response.json()["error"]


def test_a_stream_that_waits_sends_empty_objects_and_a_client_may_leave(model, client, monkeypatch):
    monkeypatch.setattr("tplocal.app.server.http.KEEP_ALIVE_SECONDS", 0.01)
    released = threading.Event()
    monkeypatch.setattr(model, "reply", lambda prompt: "Done." if released.wait(60) else "Too late.")
    try:
        chunks = client.chat("main", [ASK], stream=True)
        assert [(chunk.message.content, chunk.done) for chunk in islice(chunks, 2)] == [("", False)] * 2
        eventually(lambda: model.session.engine_client.open_requests)
        chunks.close()
        eventually(lambda: not model.session.engine_client.open_requests)
    finally:
        released.set()


def test_a_stream_begins_while_the_model_wakes_and_a_late_refusal_is_a_line(long_tiny, monkeypatch):
    monkeypatch.setattr("tplocal.app.server.http.KEEP_ALIVE_SECONDS", 0.01)
    with scripted_model(long_tiny) as model, ollama_client(model.http) as client:
        model.may_start.clear()
        client.chat("any", keep_alive=0)
        eventually(lambda: model.session.state == "asleep")
        refused = client.chat("any", [ASK], options={"top_p": 7}, stream=True)
        answered = client.generate("any", "Hi", stream=True)
        assert (next(refused).done, next(answered).done) == (False, False)
        model.may_start.set()
        assert "".join(chunk.response for chunk in answered) == "Done."
        with pytest.raises(ollama.ResponseError, match="top_p"):
            list(refused)

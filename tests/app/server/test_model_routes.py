"""What clients learn of the model before they send anything."""

import threading

import anthropic
import openai
import pytest

from support.api import serving
from support.dialects import ASK, TEMPLATE, scripted_model

COUNTING_AND_NOT = ("/v1/messages/count_tokens", "/tokenize", "/v1/messages")


def test_every_served_name_is_listed_with_the_context(model):
    for client, kind in ((model.gpt, openai.types.Model), (model.claude, anthropic.types.ModelInfo)):
        entries = [kind.model_validate(entry.to_dict()) for entry in client.models.list()]
        assert [entry.id for entry in entries] == ["main", "org/alias"]
        assert client.models.retrieve("org/alias").id == "org/alias"
    entry = model.http.get("/v1/models/main").json()
    fields = ("max_model_len", "context_length", "context_window", "max_context_length", "max_input_tokens")
    assert {entry[field] for field in fields} == {8192}
    with pytest.raises(openai.NotFoundError, match="main, org/alias"):
        model.gpt.models.retrieve("other")


def test_an_answer_carries_the_first_name(model):
    assert model.gpt.chat.completions.create(model="org/alias", messages=[ASK]).model == "main"


def test_tokenizer_info_has_what_lm_eval_reads(model):
    info = model.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<|end|>", None, TEMPLATE)
    eos = model.http.post("/tokenize", json={"prompt": info["eos_token"], "add_special_tokens": False}).json()
    assert eos["tokens"] == [257]


def test_tokens_are_counted_while_the_queue_is_full(long_tiny, monkeypatch):
    released = threading.Event()
    with scripted_model(long_tiny, max_batch=1) as model, serving(model.session, max_queue=0) as http:
        monkeypatch.setattr(model, "reply", lambda prompt: "Done." if released.wait(60) else "Too late.")
        body = {"messages": [ASK]}
        with http.stream("POST", "/v1/messages", json=body | {"stream": True}):
            statuses = [http.post(path, json=body).status_code for path in COUNTING_AND_NOT]
            released.set()
        assert statuses == [200, 200, 429]

"""A prompt that is too long is refused in the words by which clients know to compact."""

import json
import re

import anthropic
import openai
import pytest

CONTEXT = 8192
# Just too long; far too long, so that it is counted in pieces; and too long to be read at all.
LENGTHS = [CONTEXT, 100_000, 1_200_000]


def asking(length):
    return [{"role": "user", "content": "x" * length}]


def check_openai_words(message):
    # LiteLLM and opencode look for the first sentence, and LangChain in a stream for the last.
    numbers = re.search(r"This model's maximum context length is (\d+) tokens.*? (\d+) tokens", message)
    assert int(numbers[1]) == CONTEXT < int(numbers[2])
    assert "exceeds the context window" in message


@pytest.mark.parametrize("length", LENGTHS)
def test_openais_routes(model, length):
    for send in (
        lambda: model.gpt.chat.completions.create(model="any", messages=asking(length), stream=True),
        lambda: model.gpt.completions.create(model="any", prompt="x" * (length + 1)),
        lambda: model.gpt.responses.create(model="any", input=asking(length)),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            send()
        assert refusal.value.code == "context_length_exceeded"
        check_openai_words(refusal.value.message)


@pytest.mark.parametrize("length", LENGTHS)
def test_anthropics_route(model, length):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        model.claude.messages.create(model="any", messages=asking(length), max_tokens=9, stream=True)
    numbers = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal.value.body["error"]["message"])
    assert int(numbers[1]) > int(numbers[2]) == CONTEXT


def test_the_number_is_the_prompts_own_count(model):
    request = {"model": "any", "messages": asking(CONTEXT)}
    count = model.claude.messages.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"{count} tokens > {CONTEXT}"):
        model.claude.messages.create(max_tokens=9, **request)


def test_codex_learns_of_it_inside_the_stream_and_the_sdk_raises(model):
    response = model.http.post("/v1/responses", json={"input": asking(CONTEXT), "stream": True})
    last = json.loads(response.text.rpartition("data: ")[2])
    assert (response.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"

    with pytest.raises(openai.APIError) as refusal:
        list(model.gpt.responses.create(model="any", input=asking(CONTEXT), stream=True))
    check_openai_words(refusal.value.message)


def test_other_refusals_of_a_stream_keep_their_status(model):
    assert model.http.post("/v1/responses", json={"input": "Hi", "stream": True, "top_p": 7}).status_code == 400

"""Each spelling of an option reaches the scheduler or the template, in every dialect."""

import json

import pytest

from support.dialects import ASK, READERS, scripted_model

BODIES = {
    "/v1/chat/completions": {"messages": [ASK]},
    "/v1/responses": {"input": [ASK]},
    "/v1/messages": {"messages": [ASK]},
    "/v1/completions": {"prompt": "Go on."},
}
CHAT, RESPONSES, MESSAGES, _ = BODIES


def ending(model, path, **options):
    """What the template wrote after the question."""
    response = model.http.post(path, json=BODIES[path] | options)
    assert response.status_code == 200, response.text
    return model.prompt.rpartition("Go on.<|end|>")[2].replace("<|start|>assistant: ", "")


@pytest.mark.parametrize("path", BODIES)
def test_the_sampling_options_of_vllm_and_llama_cpp(model, path):
    ending(model, path, repeat_penalty=1.25, stop_token_ids=[7], min_tokens=2)
    sampling = model.request.sampling_params
    assert (sampling.repetition_penalty, sampling.min_tokens) == (1.25, 2)
    assert 7 in model.request.stop_tokens


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        (CHAT, {"reasoning_effort": "max"}, "(effort high)<think>"),
        (CHAT, {"reasoning": {"effort": "low"}}, "(effort low)<think>"),
        (CHAT, {"thinking": {"type": "enabled"}}, "<think>"),
        (CHAT, {"enable_thinking": True}, "<think>"),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "(effort low)"),
        (RESPONSES, {"reasoning": {"effort": "minimal", "summary": "auto"}}, "(effort low)<think>"),
        (
            RESPONSES,
            {
                "reasoning": {"effort": "low"},
                "input": [{"type": "configuration_update", "reasoning": {"effort": "high"}}, ASK],
            },
            "(effort high)<think>",
        ),
        (MESSAGES, {}, ""),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}, "(effort medium)<think>"),
    ],
)
def test_efforts(model, path, options, expected):
    assert ending(model, path, **options) == expected


def test_thinking_that_is_disabled_outweighs_an_effort(model):
    assert "<think>" not in ending(model, MESSAGES, thinking={"type": "disabled"}, output_config={"effort": "high"})


def test_a_final_message_is_continued(model):
    model.says = " two"
    begun = {"role": "assistant", "content": "One,"}
    options = {"continue_final_message": True, "add_generation_prompt": False}
    [choice] = model.gpt.chat.completions.create(model="any", messages=[ASK, begun], extra_body=options).choices
    assert model.prompt.endswith("Go on.<|end|><|start|>assistant: One,")
    assert choice.message.content == " two"


SCHEMA = {"type": "integer"}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        ({"guided_json": SCHEMA}, "json_schema", SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, "json_schema", SCHEMA),
        ({"json_schema": SCHEMA}, "json_schema", SCHEMA),
        ({"structured_outputs": {"json": SCHEMA}}, "json_schema", SCHEMA),
        ({"structured_outputs": {"json_object": True}}, "json_schema", {"type": "object"}),
        ({"guided_regex": "a+"}, "regex", "a+"),
        ({"structured_outputs": {"regex": "a+"}}, "regex", "a+"),
        ({"guided_choice": ["a.b", "c"]}, "regex", r"a\.b|c"),
        ({"structured_outputs": {"choice": ["a.b", "c"]}}, "regex", r"a\.b|c"),
        ({"guided_grammar": 'start: "a"'}, "grammar", 'start: "a"'),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, "grammar", 'start: "a"'),
        ({"grammar": 'root ::= "a"'}, "grammar", 'root ::= "a"'),
        ({"grammar": ""}, "grammar", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, "thinking_budget", 7),
        ({"reasoning": {"max_tokens": 7}}, "thinking_budget", 7),
        ({"thinking_budget": 7}, "thinking_budget", 7),
        ({"thinking_budget": 7.0}, "thinking_budget", 7),
        ({"thinking_token_budget": 0}, "thinking_budget", 0),
        ({"thinking_budget_tokens": 7}, "thinking_budget", 7),
        ({"thinking_budget_tokens": -1}, "thinking_budget", None),
    ],
)
def test_constraints_and_budgets_reach_the_chat_request(read, options, field, value):
    assert getattr(read(options), field) == value


@pytest.mark.parametrize(("strict", "expected"), [({}, True), ({"strict": True}, True), ({"strict": False}, False)])
def test_a_schema_is_strict_unless_its_format_says_otherwise(strict, expected):
    kind, schema = {"type": "json_schema"}, {"schema": SCHEMA} | strict
    assert READERS["chat"]({"response_format": kind | {"json_schema": schema}}).strict_schema is expected
    assert READERS["responses"]({"text": {"format": kind | schema}}).strict_schema is expected


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("options", [{"guided_choice": ["D"]}, {"guided_grammar": 'start: "D"'}], ids=["regex", "lark"])
def test_a_constraint_reaches_the_scheduler(model, path, options):
    model.says = "D"
    ending(model, path, **options)
    assert int.from_bytes(model.request.grammar_bitmask, "little") >> model.exchanges[-1][1][0] & 1


def test_the_launchs_effort_applies_where_none_is_given_and_is_counted(long_tiny):
    with scripted_model(long_tiny, reasoning_effort="low") as model:
        for path in (CHAT, RESPONSES, MESSAGES):
            assert ending(model, path) == "(effort low)<think>"
        assert model.http.post("/tokenize", json=BODIES[CHAT]).json()["tokens"] == list(model.request.prompt)
        assert model.claude.messages.count_tokens(model="any", messages=[ASK]).input_tokens == len(model.request.prompt)
        assert "<think>" not in ending(model, MESSAGES, thinking={"type": "disabled"})

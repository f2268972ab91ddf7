"""Whatever we have answered is taken back, as each vendor's client collects and returns it."""

from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dialects import ASK, PATH_SCHEMA, TEMPLATE, call, scripted_model

READ = {"name": "read", "parameters": PATH_SCHEMA}
REPLY = "<think>Hm é</think>So.\n" + call("read", path='a"é') + "\n" + call("patch", input="+x\n")
# What models write, well or badly.
PIECES = [
    "<think>Hm 模</think>",
    "<think>",
    "</think>",
    "So 😀",
    "\n",
    "<|start|>",
    call("read", path='a"é'),
    call("patch", input="+x\n"),
    call("unknown"),
    call("not a name!", path=[{}]),
    '<tool_call>{"name": "read", "arguments": "[1"}</tool_call>',
    '<tool_call>{"name": "read", "arguments": {"path": "\\ud83d", "n": 1e999}}</tool_call>',
    '<tool_call>{"name": "read", "arguments": {\'path\': None}}',
    "<tool_call>",
]
# Published templates have each of these rules.
RULES = (
    "{% for message in messages %}"
    "{% if not (message.content or message.tool_calls) %}{{ raise_exception('Empty.') }}{% endif %}"
    "{% if message.tool_calls and message.tool_calls | length > 1 %}{{ raise_exception('One call.') }}{% endif %}"
    "{% if (message.role == 'assistant') != (loop.index0 is odd) %}{{ raise_exception('Alternate.') }}{% endif %}"
    "{% endfor %}"
)


def through_chat(model, limit):
    tools = [{"type": "function", "function": READ}, {"type": "custom", "custom": {"name": "patch"}}]
    options = {"model": "any", "tools": tools}
    [choice] = model.gpt.chat.completions.create(messages=[ASK], max_tokens=limit, **options).choices
    results = [{"role": "tool", "tool_call_id": each.id, "content": "R"} for each in choice.message.tool_calls or ()]
    model.gpt.chat.completions.create(messages=[ASK, choice.message, *results, ASK], max_tokens=1, **options)
    return len(results)


def through_responses(model, limit):
    options = {"model": "any", "tools": [{"type": "function", **READ}, {"type": "custom", "name": "patch"}]}
    stream = model.gpt.responses.create(input=[ASK], max_output_tokens=limit, stream=True, **options)
    items = [event.item for event in stream if event.type == "response.output_item.done"]  # as Codex collects them
    calls = [item for item in items if item.type.endswith("_call")]
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "R"} for each in calls]
    model.gpt.responses.create(input=[ASK, *items, *results, ASK], max_output_tokens=1, **options)
    return len(results)


def collected(events):
    """A stream's blocks. An input that is no JSON goes back as the text that came."""
    blocks = []
    for event in events:
        if event.type == "content_block_start":
            blocks.append(event.content_block.to_dict())
        elif event.type == "content_block_delta":
            [(field, text)] = event.delta.model_dump(exclude={"type"}).items()
            blocks[-1][field] = blocks[-1].get(field, "") + text
    for block in blocks:
        if "partial_json" in block:
            block["input"] = block.pop("partial_json")
            with suppress(ValueError):
                block["input"] = msgspec.json.decode(block["input"])
    return blocks


def through_messages(model, limit):
    patch = {"name": "patch", "input_schema": {"type": "object"}}
    options = {"model": "any", "tools": [{"name": "read", "input_schema": PATH_SCHEMA}, patch]}
    if limit % 2:
        blocks = collected(model.claude.messages.create(messages=[ASK], max_tokens=limit, stream=True, **options))
    else:
        blocks = model.claude.messages.create(messages=[ASK], max_tokens=limit, **options).to_dict()["content"]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": each["id"], "content": "R"} for each in calls]
    history = [ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}, ASK]
    model.claude.messages.create(messages=history, max_tokens=1, **options)
    return len(results)


in_each_dialect = pytest.mark.parametrize("round_trip", [through_chat, through_responses, through_messages])


@pytest.fixture(scope="module")
def strict_model(long_tiny):
    with scripted_model(long_tiny, context=8192, chat_template=RULES + TEMPLATE) as model:
        yield model


def check_taken_back(model, round_trip, limit):
    num_results = round_trip(model, limit)
    assert model.prompt.count(ASK["content"]) == 2
    assert model.prompt.count("tool: R") == num_results


@in_each_dialect
def test_a_whole_reply_comes_back_as_the_model_wrote_it(model, round_trip):
    model.says = REPLY
    assert round_trip(model, 999) == 2
    calls = '<tool_call>{"name": "read", "arguments": {"path": "a\\"é"}}</tool_call>' + call("patch", input="+x\n")
    assert f"assistant: <think>Hm é</think>So.{calls}<|end|><|start|>tool: R<|end|><|start|>tool: R" in model.prompt


@pytest.mark.slow
@in_each_dialect
@settings(max_examples=50)
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=5), num_lost=st.integers(0, 70))
def test_any_reply_that_is_cut_anywhere_is_taken_back(strict_model, round_trip, pieces, num_lost):
    strict_model.says = "".join(pieces)
    check_taken_back(strict_model, round_trip, max(1, len(strict_model.says.encode()) + 1 - num_lost))


@pytest.mark.thorough
@in_each_dialect
def test_a_reply_that_is_cut_at_each_token_is_taken_back(strict_model, round_trip):
    strict_model.says = REPLY
    for limit in range(1, len(REPLY.encode()) + 1):
        check_taken_back(strict_model, round_trip, limit)

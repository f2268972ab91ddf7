"""Properties of the normaliser: any order of messages is taken, and so is any start of a model's own reply."""

import os
import random

from support.histories import TOOLS, U2, U, assistant, call, normalizer_for, render, result, system, user, words
from support.templates import for_every_template, source_of
from tplocal.core.text.parsers.output_parser import OutputParser, detect_tool_format
from tplocal.core.text.parsers.parts import merge_parts

NUM_CONVERSATIONS = 40


def random_conversation(rng):
    messages = []
    for index in range(rng.randint(1, 9)):
        text = rng.choice([f"Wtext{index}"] * 4 + [""])
        calls = [call(10 * index + each) for each in range(rng.randint(1, 2))]
        results = [result(10 * index + each) for each in rng.sample(range(len(calls)), rng.randint(0, len(calls)))]
        more = rng.choice([{}, {"reasoning_content": "Hm"}])
        choices = [[system(text)], [user(text)], [assistant(text, **more)], [result(10 * index)]]
        choices.append([{"role": "critic", "content": text}])
        messages += rng.choice([*choices, [user(text)], *[[assistant(text, *calls, **more), *results]] * 3])
    return messages


@for_every_template
def test_any_order_of_messages_keeps_its_text(name):
    normalizer = normalizer_for(source_of(name))
    rng = random.Random(name)
    for _ in range(NUM_CONVERSATIONS):
        messages = random_conversation(rng)
        tools = rng.choice([[], TOOLS])
        text = render(normalizer, messages, tools)
        assert set(words(messages, tools)) <= set(words(text)), (messages, text)


def as_message(parts):
    """As a client puts a stream together."""
    texts = {"text": "", "reasoning": ""}
    calls = []
    for kind, text in merge_parts(parts):
        if kind == "call":
            calls.append({"id": f"call_{len(calls)}", "function": {"name": text, "arguments": ""}})
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
        else:
            texts[kind] += text
    return assistant(texts["text"], *calls, reasoning_content=texts["reasoning"])


@for_every_template
def test_a_reply_in_the_templates_own_format_is_taken_back_from_any_cut(name):
    source = source_of(name)
    normalizer = normalizer_for(source)
    turn = assistant("So", call(1, {"path": 'a "é"\n'}), call(2), reasoning_content="Hm")
    prompt = render(normalizer, [U], TOOLS)
    whole = render(normalizer, [U, turn, result(1), result(2)], TOOLS)
    reply = whole[len(os.path.commonprefix([prompt, whole])) : whole.index("Wresult1")]  # noqa: RUF071 (not paths)
    assert "é" in reply

    tool_format = detect_tool_format(source)
    cuts = [OutputParser(prompt[-200:], tool_format, TOOLS).push(reply[:end], last=True) for end in range(len(reply))]
    for message in {repr(each): each for each in map(as_message, cuts)}.values():
        results = [result(1, each["id"]) for each in message.get("tool_calls", ())]
        text = render(normalizer, [U, message, *results, U2], TOOLS)
        assert set(words(U, results, U2)) <= set(words(text)), (message, text)

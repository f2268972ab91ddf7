"""Conversations as agents send them."""

import json
import re
from functools import cache

from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.control_tokens import Escaper
from tplocal.core.text.history.normalizer import Normalizer
from tplocal.core.text.parsers.output_parser import detect_tool_format
from tplocal.core.text.template import ChatTemplate

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "Which"}}, "required": ["path"]}
TOOLS = [{"name": "read", "description": "Wtool", "parameters": PATH}]
ODD_PROPERTIES = {
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "union": {"type": ["array", "null"], "items": True},
    "anything": True,
    "linked": {"$ref": "#/$defs/Missing"},
    "free": {"type": "object", "additionalProperties": {"type": "integer"}},
    "count": {"type": "integer", "enum": [1, 2], "default": 1, "description": None},
}
ODD_TOOLS = [
    *TOOLS,
    {"name": "bare"},
    {"name": "odd", "description": "Wodd", "parameters": {"properties": ODD_PROPERTIES}},
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **more):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **more}


def call(number, arguments=None, call_id=None):
    function = {"name": "read", "arguments": {"path": f"Wpath{number}"} if arguments is None else arguments}
    return {"id": f"abcdefgh{number}" if call_id is None else call_id, "type": "function", "function": function}


def result(number, call_id=None, text=None):
    call_id = f"abcdefgh{number}" if call_id is None else call_id
    return {
        "role": "tool",
        "content": f"Wresult{number}" if text is None else text,
        "tool_call_id": call_id,
        "name": "read",
    }


S, S2, U, U2, A, A2 = (
    system("Wsys1"),
    system("Wsys2"),
    user("Wask1"),
    user("Wask2"),
    assistant("Wsay1"),
    assistant("Wsay2"),
)
STEP, STEP2 = ([assistant("", call(number)), result(number)] for number in (1, 2))

# Every word that starts with W must reach the model. Past reasoning is the template's to drop.
SHAPES = {
    "a question": [U],
    "a chat": [S, U, A, U2],
    "a step": [S, U, *STEP],
    "two steps and an answer": [S, U, *STEP, *STEP2, A, U2],
    "two user turns": [S, U, U2],
    "two assistant turns": [U, A, A2, U2],
    "an empty assistant turn": [U, assistant(""), U2],
    "only reasoning": [U, assistant("", reasoning_content="Hm"), U2],
    "an empty user turn": [U, A, user("")],
    "an empty system message": [system(""), U],
    "an empty result": [U, assistant("", call(1)), result(1, text="")],
    "two calls": [S, U, assistant("", call(1), call(2)), result(1), result(2)],
    "results out of order": [U, assistant("", call(1), call(2)), result(2), result(1)],
    "text with calls": [U, assistant("Wsay1", call(1), call(2)), result(1), result(2)],
    "past text with calls": [U, assistant("Wsay1", call(1)), result(1), A2, U2],
    "reasoning and text with a call": [U, assistant("Wsay1", call(1), reasoning_content="Hm"), result(1)],
    "text before a call": [U, A, *STEP],
    "text after a result": [S, U, *STEP, U2],
    "text between results": [U, assistant("", call(1), call(2)), result(1), U2, result(2)],
    "a call without its result": [U, assistant("", call(1)), U2],
    "a call last": [U, assistant("", call(1))],
    "a result without its call": [U, A, result(1)],
    "a result first": [S, result(1), U],
    "only a result": [S, result(1)],
    "the assistant first": [S, A, U],
    "the assistant last": [U, A],
    "no user": [S, *STEP],
    "only a system message": [S],
    "two system messages": [S, S2, U],
    "system after user": [S, U, S2],
    "system after user, answered": [U, S2, A, U2],
    "system after assistant": [S, U, A, S2, U2],
    "system after a result": [S, U, *STEP, S2],
    "system between steps": [S, U, *STEP, S2, *STEP2],
    "a developer message": [S, {"role": "developer", "content": "Wsys2"}, U],
    "cut-off arguments": [U, assistant("", call(1, '{"path": "Wcut.t')), result(1)],
    "arguments as text": [U, assistant("", call(1, '{"path": "Wpath1"}')), result(1)],
    "arguments that are a list": [U, assistant("", call(1, '["Wpath1"]')), result(1)],
    "no arguments": [U, assistant("", call(1, "")), result(1)],
    "deep arguments": [U, assistant("", call(1, '{"a": ' + "[" * 300 + '"Wdeep"' + "]" * 300 + "}")), result(1)],
    "long ids": [U, assistant("", call(1, call_id="toolu_0123456789")), result(1, "toolu_0123456789")],
    "no ids": [U, assistant("", call(1, call_id=""), call(2, call_id="")), result(1, ""), result(2, "")],
}


def words(*values):
    return re.findall(r"W[a-z]+\d*", json.dumps(values))


@cache
def normalizer_for(source):
    return Normalizer(ChatTemplate(source, SPECIAL), detect_tool_format(source))


def render(normalizer, messages, tools=(), **options):
    return normalizer.render(ChatRequest(messages, tools, **options), Escaper())

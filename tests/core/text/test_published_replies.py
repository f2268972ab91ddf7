"""A published template's own rendering of a reply is read back exactly, and passes the grammar that forces a call."""

import os
import re

import pytest

from support.grammars import Speaker
from support.histories import SPECIAL
from support.replies import TOOLS, read
from support.templates import PUBLISHED
from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.parsers.hermes import PromptedFormat
from tplocal.core.text.parsers.output_parser import detect_tool_format
from tplocal.core.text.parsers.values import as_json
from tplocal.core.text.template import ChatTemplate, ConversationRefusedError

pytestmark = pytest.mark.slow

FAMILIES = "qwen|carnice|gemma4|gemma-4|diffusion|llama3[._][12]|gptoss|mistral|devstral|muse|glm|deepseek|nemotron"
FAMILIES += "|minimax|seed-oss|stepfun|laguna|hermes|granite-4"
# These write no calls, in any format.
WITHOUT_CALLS = r"__(qwen2|llama3_1_v2|mistral(_v[23])?|deepseek_r1_distill.*|.*R1-Distill-Llama-8B)$"
TEMPLATES = [
    path
    for path in sorted(PUBLISHED.glob("*.jinja"))
    if re.search(FAMILIES, path.stem, re.IGNORECASE) and not re.search(WITHOUT_CALLS, path.stem)
]
END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|eot|call|return|end_of_text|tool_response|observation)\|?>|</s>|<turn\|>|\[e~\[|<seed:eos>"
    r"|<\uff5cend▁of▁sentence\uff5c>|<SPECIAL_12>|</assistant>"
)
ARGUMENTS = {
    "path": "007",
    "text": "  if a < b && c:\n\tprint(\"</parameter> 東京 🌦 \\n\", {'k': [1]})\n\nend </arg_value> ",
    "days": -3,
    "ratio": 0.25,
    "force": False,
    "tags": ["x", "y z", "it's"],
    "place": {"city": "12", "floors": [1, 2], "lit": True},
    "unit": "1",
    "note": "true",
}
PROPERTIES = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "days": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"type": "object", "$ref": "#/$defs/place"},
    "unit": {"type": "string", "enum": ["1", "2"]},
    "note": {"type": "string", "anyOf": [{"type": "string"}, {"type": "null"}]},
}
PLACE = {"city": {"type": "string"}, "floors": {"type": "array", "items": {"type": "integer"}}, "lit": {}}
PARAMETERS = {
    "type": "object",
    "properties": {key: value | {"description": key} for key, value in PROPERTIES.items()},
    "$defs": {"place": {"type": "object", "properties": PLACE}},
}
OFFERED = [TOOLS[0] | {"parameters": PARAMETERS}, TOOLS[1]]
QUESTION = {"role": "user", "content": "Go on."}


def render_reply(source, calls, reasoning=""):
    """The prompt, and what the template adds to it for an assistant's turn, up to the token that ends the turn."""
    template = ChatTemplate(source, SPECIAL)
    variables = {"tools": [{"type": "function", "function": tool} for tool in OFFERED]}
    variables |= {"enable_thinking": bool(reasoning), "thinking": bool(reasoning)}
    prompt = template.render([QUESTION], variables)
    for spell in (dict, as_json):
        listed = [
            {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
            for index, (name, arguments) in enumerate(calls)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": listed}
        if reasoning:
            turn |= {"reasoning_content": reasoning, "thinking": reasoning}
        result = {"role": "tool", "content": "Done.", "tool_call_id": "abcdefgh0", "name": calls[0][0]}
        # Nemotron 2 writes a last turn differently.
        messages = [QUESTION, turn, result] if "<TOOLCALL>" in source else [QUESTION, turn]
        try:
            whole = template.render(messages, variables | {"add_generation_prompt": False})
        except ConversationRefusedError:
            continue
        # A history may leave out the reasoning tags that a prompt ends with, or differ in its first message.
        cue, after = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole))
        shared = os.path.commonprefix([cue, after])  # noqa: RUF071 (not paths)
        shared = re.sub(r"<[^<>]*$", "", shared)
        return shared, END_OF_TURN.split(after.removeprefix(shared))[0]
    return None


@pytest.fixture(params=TEMPLATES, ids=lambda path: path.stem)
def source(request):
    return request.param.read_text()


@pytest.mark.parametrize("reasoning", ["", "First a < b.\n\nThen write."], ids=["plain", "reasoning"])
def test_a_templates_own_calls_are_read_back(source, reasoning):
    tool_format = detect_tool_format(source)
    assert not isinstance(tool_format, PromptedFormat)
    calls = [("write", ARGUMENTS), ("clock", {})]
    if tool_format.layout.between is None:
        del calls[1:]
    prompt_end, reply = render_reply(source, calls, reasoning)
    thought = [("reasoning", reasoning)] if reasoning and reasoning in reply else []
    assert read(tool_format, prompt_end, OFFERED, reply) == thought + calls


def test_a_templates_own_call_passes_the_grammar(source):
    # Some templates write a list as Python does, where the grammar has JSON.
    arguments = {key: ARGUMENTS[key] for key in ("path", "text", "days", "force", "unit")}
    arguments["text"] = 'a < b\n"</parameter>" 🌦'
    prompt_end, reply = render_reply(source, [("write", arguments)])
    speaker = Speaker(source, special=True)
    reasoning = speaker.format.reasoning
    if reasoning.close in reply and reasoning.markers:
        reply = reply.partition(reasoning.close)[2]
    request = ChatRequest([QUESTION], [tool | {"strict": True} for tool in OFFERED], ["write"])
    assert speaker.refused(request, reply.strip("\n"), prompt_end if not reasoning.markers else "") is None

"""Whatever plainly is a call is recovered, and no argument is ever shortened in silence."""
# ruff: noqa: RUF001 (DeepSeek's tokens have wide bars)

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from support.replies import FAMILIES, HEADER, M3, TOOLS, parse, read_as
from tplocal.core.text.parsers.output_parser import OutputParser, detect_tool_format

EVERY = pytest.mark.parametrize("name", FAMILIES)
TAGGED = ["qwen-xml", "seed", "glm", "minimax", "deepseek-v3.2", "deepseek-v4.1", "muse"]
WITH_TAGS_AROUND_REASONING = [name for name in FAMILIES if name not in ("harmony", "muse", "llama3")]
THOUGHT = ("reasoning", "Hm.")
CLOCK = ("clock", {})


def written(text="x"):
    return ("write", {"path": "a.txt", "text": text, "days": 3})


def tags_of(call):
    return re.findall(r"<[^<>]*>|\[[A-Z_]+\]", call)


@EVERY
def test_reasoning_and_then_a_call(name):
    family = FAMILIES[name]
    assert read_as(name, family.thought + family.calling("x")) == [THOUGHT, written()]


@pytest.mark.parametrize("name", WITH_TAGS_AROUND_REASONING)
def test_a_whole_call_in_the_reasoning(name):
    family = FAMILIES[name]
    opening, _, closing = family.thought.partition("Hm.")
    call = family.calling("x")
    start = f"{opening}Hm.\n{call}"
    assert read_as(name, start) == read_as(name, f"{start}\n{closing}\n") == [THOUGHT, written()]
    assert read_as(name, f"{start}{closing}Done.") == [THOUGHT, written(), ("text", "Done.")]
    assert read_as(name, start + closing + call) == [THOUGHT, written()]
    assert read_as(name, start + closing + family.calling("y")) == [THOUGHT, written(), written("y")]

    draft = ("reasoning", f"Hm.\n{call} Or not.")
    assert read_as(name, f"{start} Or not.{closing}No.") == [draft, ("text", "No.")]
    assert read_as(name, f"{start} Or not.{closing}{family.calling('y')}") == [draft, written("y")]
    assert read_as(name, f"{start} Or not.{closing}") == [draft, written()]
    assert read_as(name, f"{start} Or not.", cut_off=True) == [draft]

    for other in (call.replace("write", "wipe"), call[: call.index("a.txt") + 2]):
        assert read_as(name, f"{opening}{other}{closing}So.") == [("reasoning", other), ("text", "So.")]


def test_under_a_grammar_the_reasoning_holds_no_calls():
    family = FAMILIES["glm"]
    parser = OutputParser("<think>", detect_tool_format(family.marks), TOOLS, calls_in_reasoning=False)
    assert parser.push(family.calling("x"), last=True) == [("reasoning", family.calling("x"))]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_quote_any_tag_or_a_whole_call(name):
    family = FAMILIES[name]
    call = family.calling("inner").rpartition("<|message|>")[2]
    values = [f"Write {call} for that.", f"{call}\n{call}", f"```\n{call}\n```", "", "\n", " \n\nx\n\n "]
    values.append(" and ".join(tag for tag in tags_of(call) if "/" not in tag))
    for tag in tags_of(call):
        values += [tag, f"a {tag} b", f'"{tag}"\n', f"a\n{tag}\nb", f"{tag} b", f"a{tag}"]
    for value in values:
        assert read_as(name, family.calling(value)) == [written(value)], value
        if name != "muse":
            assert read_as(name, family.calling(value) * 2) == [written(value)] * 2, value


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.raw])
@given(st.text(st.sampled_from("\"'\\{}[],: \n<a\x00é😀")))
def test_valid_json_is_never_mended(name, value):
    assert read_as(name, FAMILIES[name].calling(value)) == [written(value)]


@EVERY
def test_a_call_that_is_cut_anywhere_is_whole_or_unfinished(name):
    family = FAMILIES[name]
    tool_format = detect_tool_format(family.marks)
    value = 'a </parameter> "b" </arg_value> c'
    text = family.calling(value)
    for end in range(len(text) + 1):
        parts, parser = parse(tool_format, family.prompt_end, TOOLS, text[:end], cut_off=True)
        arguments = dict(parts).get("arguments", "")
        assert json.dumps(written(value)[1]).startswith(arguments)
        assert not parser.num_calls or parser.call_complete == arguments.endswith("}")
    assert parser.num_calls == parser.call_complete == 1


@pytest.mark.parametrize("name", TAGGED)
def test_closing_tags_may_be_missing_only_if_the_model_itself_stopped(name):
    text = FAMILIES[name].calling("x")
    text = text[: text.index(">", text.rindex("3", 0, text.rindex("</", 0, text.rindex("</")) + 1)) + 1]
    assert read_as(name, text) == [written()]
    assert read_as(name, text, cut_off=True) == [("write", '{"path": "a.txt", "text": "x", "days": ')]


XML = FAMILIES["qwen-xml"].calling("x")
GLM = FAMILIES["glm"].calling("x")
HERMES = FAMILIES["hermes"].calling("x")
GEMMA = FAMILIES["gemma"].calling("x")
DSML = FAMILIES["deepseek-v4"].calling("x")
MINIMAX = FAMILIES["minimax"].calling("x")
MUSE = FAMILIES["muse"].calling("x")
SLIPS = [
    ("qwen-xml", XML.removeprefix("<tool_call>")),
    ("qwen-xml", f"<tool_call>\n{XML}\n</tool_call>"),
    ("qwen-xml", XML.replace("</function>", "")),
    ("qwen-xml", XML.replace("</function>", "</function>\n</function>")),
    ("qwen-xml", XML.replace("</parameter>\n", "")),
    ("qwen-xml", XML.replace("\n", "")),
    ("qwen-xml", XML.replace("3\n</parameter>", "3\n</parameter>\n</parameter>")),
    ("qwen-xml", XML.replace("<parameter=days>", "</function>\n<parameter=days>")),
    ("qwen-xml", XML.replace("<parameter=days>", "</function>\n</tool_call>\n<parameter=days>")),
    ("qwen-xml", XML.replace("=text>", "=text")),
    ("qwen-xml", XML.replace("=write>", '="functions.write">')),
    ("qwen-xml", XML.replace("<function=write>", "<function=write>\n<function=write>")),
    ("qwen-xml", HERMES),
    ("qwen-xml", '<tool_call><function=write>{"path": "a.txt", "text": "x", "days": 3}</function></tool_call>'),
    ("hermes", XML),
    ("hermes", HERMES.replace("\n{", "\n```json\n{").replace("}\n", "}\n```\n")),
    ("hermes", HERMES.removeprefix("<tool_call>")),
    ("hermes", HERMES.removeprefix("<tool_call>").removesuffix("</tool_call>")),
    ("hermes", f"<tool_call>{HERMES}</tool_call>"),
    ("hermes", HERMES.replace("}}", "}}}")),
    ("hermes", HERMES.replace("}}", "")),
    ("hermes", HERMES.replace("3}", '"3",}')),
    ("hermes", HERMES.replace('"', "'")),
    ("hermes", HERMES.replace('"x",', '"x"')),
    ("hermes", HERMES.replace('"days"', "days")),
    ("hermes", HERMES.replace('"arguments": {', "").replace("}}", "}")),
    ("hermes", f"<tool_call>{json.dumps({'name': 'write', 'arguments': json.dumps(written()[1])})}</tool_call>"),
    ("glm", GLM.replace("<arg_value>", "")),
    ("glm", GLM.replace("</arg_key>", "")),
    ("glm", GLM.replace("</arg_value>", "")),
    ("glm", GLM.replace("<arg_key>", "", 1)),
    ("glm", GLM.replace("<arg_key>", " ", 1)),
    ("glm", GLM.replace("<arg_key>", "<tool_call>", 1)),
    ("glm", GLM.replace("</arg_key>", "</arg_key></arg_key>").replace("<arg_key>", "<arg_key><arg_key>")),
    ("glm", HERMES),
    ("minimax", MINIMAX.replace('"', "")),
    ("minimax", MINIMAX.replace('"', "'")),
    ("minimax", MINIMAX.removeprefix("<minimax:tool_call>")),
    ("minimax-m3", FAMILIES["minimax-m3"].calling("x").removeprefix(f"{M3}<tool_call>")),
    ("deepseek-v4", DSML.removeprefix("<｜DSML｜tool_calls>")),
    ("deepseek-v4", DSML.replace('"false"', '"true"')),
    ("deepseek-v4", DSML.replace(' string="true"', "")),
    ("deepseek-v3", FAMILIES["deepseek-v3.1"].calling("x").removeprefix("<｜tool▁calls▁begin｜>")),
    ("deepseek-v3", HERMES),
    ("mistral-args", FAMILIES["mistral-args"].calling("x").replace("[ARGS]", "")),
    ("mistral-args", "[TOOL_CALLS]" + FAMILIES["mistral"].calling("x")),
    ("gemma", GEMMA.removeprefix("<|tool_call>")),
    ("gemma", GEMMA.replace(">call:", ">:")),
    ("gemma", GEMMA.replace(':<|"|>', ":")),
    ("gemma", GEMMA.replace('<|"|>', "")),
    ("gemma", GEMMA.replace("3}", '<|"|>3<|"|>')),
    ("gemma", "<|tool_call>call:write(path=\"a.txt\", text='x', days=3)<tool_call|>"),
    ("muse", MUSE.replace('write">\n<atem:parameter name="path', "write.path")),
    ("muse", MUSE.replace(" to=write", " to=user")),
    ("muse", MUSE.replace(" to=write", " to=self")),
    ("muse", " to=self<|message|>" + MUSE),
]


@pytest.mark.parametrize(("name", "text"), SLIPS, ids=[f"{index}-{name}" for index, (name, _) in enumerate(SLIPS)])
def test_a_slip_is_mended(name, text):
    assert read_as(name, text) == [written()]


@pytest.mark.parametrize(
    ("name", "spelled", "value"),
    [
        ("hermes", '"print("}") and "a", b"', 'print("}") and "a", b'),
        ("hermes", '"C:\\dir\\users \\ud83d \\ud83d\\ude00\n"', "C:\\dir\\users \ufffd 😀\n"),
        ("hermes", "1.10", "1.10"),
        ("gemma", 'Paris, France {}<|"|>', "Paris, France {}"),
        ("gemma", '<|"|>a <|"|> b<|"|>', 'a <|"|> b'),
    ],
)
def test_a_badly_quoted_string_stays_whole(name, spelled, value):
    assert read_as(name, FAMILIES[name].call.replace('<|"|>VALUE<|"|>', "VALUE").replace("VALUE", spelled)) == [
        written(value)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "Write <function=write> and then <parameter=path>."),
        ("qwen-xml", "<function=wipe>\n</function>"),
        ("hermes", 'For example {"name": "clock", "arguments": {}} would do.'),
        ("hermes", '{"name": "clock"}'),
        ("glm", "Use <tool_call> and </tool_call> for it"),
        ("gemma", "I will call:clock (later), or call:wipe{}"),
        ("mistral-args", "[TOOL_CALLS] starts a call"),
    ],
)
def test_what_only_speaks_of_a_call_stays_text(name, text):
    assert read_as(name, text) == [("text", text)]


def test_muse_speaks_before_its_calls_and_answers_without_tools():
    clock = f'<|eom|>{HEADER} to=clock<|message|><atem:function_calls><atem:invoke name="clock"></atem:invoke>'
    text = f" to=commentary<|message|>Wait.<|eom|>{HEADER}{MUSE}{clock}"
    assert read_as("muse", text) == [("text", "Wait."), written(), CLOCK]
    text = FAMILIES["muse"].thought + " to=user<|message|>Go to=there."
    assert read_as("muse", text, tools=()) == [THOUGHT, ("text", "Go to=there.")]
    assert read_as("muse", "No header.") == [("text", "No header.")]
    for end in range(len(text) - len("Go to=there.")):
        assert "text" not in dict(read_as("muse", text[:end], cut_off=True))


def test_a_list_that_the_calls_end_breaks_off_stays_unfinished():
    assert read_as("gemma", "<|tool_call>call:write{days:[1<tool_call|>") == [("write", '{"days": [1')]


def test_harmony_may_give_a_tools_one_argument_as_bare_text():
    tools = [{"name": "patch", "parameters": {"properties": {"input": {"type": "string"}}}}]
    text = " to=functions.patch<|channel|>commentary<|message|>*** Begin"
    assert read_as("harmony", text, tools) == [("patch", {"input": "*** Begin"})]
    assert read_as("harmony", text, tools, cut_off=True) == [("patch", "{")]


INTEGER = {"type": "integer"}
STRINGS = {"type": "array", "items": {"type": "string"}}
DEFINITIONS = {"a/b": {"anyOf": [{"$ref": "#/$defs/a~1b"}, INTEGER]}, "text": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRINGS, "['x', 'y z']", ["x", "y z"]),
        (STRINGS, "('it\\'s', \"\\d\", 7)", ["it's", "\\d", "7"]),
        (STRINGS, '"[\\"x\\"]"', ["x"]),
        (STRINGS, "[x, y]", "[x, y]"),
        (STRINGS, "['x'] + ['y']", "['x'] + ['y']"),
        ({"properties": {"n": INTEGER}}, "{'n': '3', 'on': true, 'off': None}", {"n": 3, "on": True, "off": None}),
        ({"type": "boolean"}, " FALSE ", False),
        (INTEGER, "3.0", 3),
        (INTEGER, "3 days", "3 days"),
        (INTEGER, "9007199254740993", 9007199254740993),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/text"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, STRINGS]}, "['x']", ["x"]),
        ({"oneOf": [{"type": "string"}, STRINGS]}, '{"a": 1}', '{"a": 1}'),
        ({"type": ["string", "integer"]}, '"12"', '"12"'),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["null", "1", 2, None]}, "null", "null"),
        ({"enum": ["null", "1", 2, None]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/a~1b"}, "3", 3),
        ({"$ref": "#/$defs/missing"}, "3", 3),
        ({"type": [{}], "enum": 1, "anyOf": 2}, "x", "x"),
    ],
)
def test_an_argument_is_typed_by_the_whole_schema(schema, text, value):
    text = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    for parameters in ({"properties": {"a": schema}}, {"allOf": [{"additionalProperties": schema}]}):
        [(_, arguments)] = read_as("glm", text, [{"name": "f", "parameters": parameters | {"$defs": DEFINITIONS}}])
        assert json.dumps(arguments) == json.dumps({"a": value})


@EVERY
@given(data=st.data())
def test_a_damaged_reply_is_read_alike_in_pieces_and_its_arguments_start_valid_json(name, data):
    family = FAMILIES[name]
    text = family.thought + family.calling("x") * 2
    fragments = st.sampled_from([*tags_of(text), *"\"'\\{}[],:\n <", "\\ud83d", "None", ""])
    for fragment in data.draw(st.lists(fragments, max_size=5)):
        start = data.draw(st.integers(0, len(text)))
        text = text[:start] + fragment + text[start + data.draw(st.sampled_from([0, 0, 1, 12, 999])) :]
    cut_off = data.draw(st.booleans())
    arguments = (detect_tool_format(family.marks), family.prompt_end, TOOLS, text)
    parts, parser = parse(*arguments, cut_off=cut_off)
    assert parse(*arguments, range(len(text)), cut_off)[0] == parts
    texts = [part.text for part in parts if part.kind == "arguments"]
    assert all(isinstance(from_json(each, allow_partial=True), dict) for each in texts)
    if texts and parser.call_complete:
        json.loads(texts[-1])

"""Replies are divided alike wherever their text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.replies import HEADER, parse
from tplocal.core.text.parsers.gemma import GemmaFormat
from tplocal.core.text.parsers.glm import GlmFormat
from tplocal.core.text.parsers.harmony import HarmonyFormat
from tplocal.core.text.parsers.hermes import HermesFormat, PromptedFormat
from tplocal.core.text.parsers.llama3 import Llama3Format
from tplocal.core.text.parsers.mistral import MistralArgsFormat, MistralFormat
from tplocal.core.text.parsers.muse import MuseFormat
from tplocal.core.text.parsers.output_parser import OutputParser, detect_tool_format, visible_markers
from tplocal.core.text.parsers.xml import QwenXmlFormat

FORMATS = {
    "hermes": HermesFormat(),
    "qwen-xml": QwenXmlFormat(),
    "llama3": Llama3Format(),
    "mistral": MistralFormat(),
    "mistral-args": MistralArgsFormat(),
    "gemma": GemmaFormat(),
    "harmony": HarmonyFormat(),
    "glm": GlmFormat(),
    "muse": MuseFormat(),
    "prompted": PromptedFormat(),
}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
PROPERTIES["zone"] = {"$ref": "#/$defs/zone"}
TOOLS = [
    {"name": "weather", "parameters": {"properties": PROPERTIES, "$defs": {"zone": {"enum": ["1", "2"]}}}},
    {"name": "clock"},
]
ARGUMENTS = '{"city": "東京 \\"}\\\\ </tool_call> 🌦", "days": [1, {"a": 2}]}'
WEATHER, CLOCK = [("call", "weather"), ("arguments", ARGUMENTS)], [("call", "clock"), ("arguments", "{}")]
XML = '<tool_call>\n<function=weather>\n<parameter=city>\n007\n"x"\n</parameter>\n<parameter=days>\n3\n</parameter>\n'
CASES = [
    (
        "hermes",
        "<think>\nhm <tool_call>\n</think>\n\nOne moment.\n"
        f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n'
        '</tool_call>\n<tool_call>{"name":"clock"}</tool_call>\n',
        [("reasoning", "hm <tool_call>"), ("text", "One moment."), *WEATHER, *CLOCK],
    ),
    (
        "hermes",
        '<tool_call>{"arguments": "{}", "id": 7, "name": "clock"}</tool_call> Done. ',
        [*CLOCK, ("text", "Done. ")],
    ),
    ("hermes", "Write <tool_call> and {this}. <tool_", None),
    ("hermes", '<tool_call>{"name": "\\ud83d"}</tool_call>', None),
    (
        "hermes",
        '<tool_call>{"name": "weather", "arguments": {"ci',
        [("call", "weather"), ("arguments", "{"), ("text", '"ci')],
    ),
    (
        "qwen-xml",
        XML + "<parameter=note>\n12\n</parameter>\n<parameter=more>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        [
            ("call", "weather"),
            ("arguments", '{"city": "007\\n\\"x\\"", "days": 3, "note": "12", "more": true}'),
            *CLOCK,
        ],
    ),
    (
        "hermes",
        '<tool_call>{"name": "weather", "arguments": {"a": "x\ny"</tool_call><tool_call>{"name": "clock"}</tool_call>',
        [("call", "weather"), ("arguments", '{"a": "x\\ny"}'), *CLOCK],
    ),
    (
        "qwen-xml",
        "<tool_call><function=weather><parameter=zone>\n1\n<parameter=days>\n2\n</function></tool_call>",
        [("call", "weather"), ("arguments", '{"zone": "1", "days": 2}')],
    ),
    ("qwen-xml", XML[:50], [("call", "weather"), ("arguments", '{"city": "00')]),
    (
        "llama3",
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "clock", "parameters": {{}}}}',
        WEATHER + CLOCK,
    ),
    ("llama3", '{"type": "function", "name": "clock", "parameters": {}}', CLOCK),
    ("llama3", ' {"name": "Ada", "parameters": {}} is JSON', None),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "clock"}}]',
        WEATHER + CLOCK,
    ),
    (
        "mistral-args",
        f"So:[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{{}}",
        [("text", "So:"), *WEATHER, *CLOCK],
    ),
    (
        "gemma",
        '<|channel>thought\nhm\n<channel|>Wait.<|tool_call>call:weather{city:<|"|>a "b",\n}<|"|>,days:[1,-2.5,{on:true,'
        'x:None}], my note : <|"|><|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
        [
            ("reasoning", "hm"),
            ("text", "Wait."),
            ("call", "weather"),
            ("arguments", '{"city": "a \\"b\\",\\n}", "days": [1, -2.5, {"on": true, "x": null}], "my note": ""}'),
            *CLOCK,
        ],
    ),
    ("gemma", f"<|tool_call>call:weather{ARGUMENTS}<tool_call|>", WEATHER),
    ("gemma", '<|tool_call>call:weather{city:<|"|>Ro', [("call", "weather"), ("arguments", '{"city": "Ro')]),
    ("gemma", "Use <|tool_call> for it", None),
    (
        "harmony",
        "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        [("reasoning", "a < b"), ("text", "Wait."), *WEATHER],
    ),
    ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}", CLOCK),
    (
        "harmony",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>b<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Go to=there <think>",
        [("reasoning", "a\n\nb"), ("text", "Go to=there <think>")],
    ),
    ("harmony", "<|channel|>analysis<|message|>cut<|end|><|start|>assistant<|chan", [("reasoning", "cut")]),
    ("harmony", "No header.", None),
]


def parsed(form, text, cuts=()):
    return parse(FORMATS[form], HEADER, TOOLS, text, cuts)[0]


@pytest.mark.parametrize(("form", "text", "expected"), CASES, ids=range(len(CASES)))
def test_each_format_is_read_whole_and_by_the_character(form, text, expected):
    assert parsed(form, text) == parsed(form, text, range(len(text))) == (expected or [("text", text)])


FRAGMENTS = [
    *sorted(visible_markers(lambda marker: True)),
    *("<function=weather>", "</function>", "<parameter=city>", "<parameter=days>", "</parameter>"),
    *(
        '{"name": "clock"',
        ', "arguments": ',
        "{",
        "}",
        "[",
        "]",
        '"',
        "\\",
        ",",
        ";",
        "\n",
        " ",
        "<",
        "1",
        "clock",
        "é",
    ),
]


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "llama3", "mistral", "mistral-args", "gemma", "harmony"])
@given(st.data())
def test_damaged_replies_too_are_read_alike_wherever_they_are_cut(form, data):
    text = data.draw(st.sampled_from([""] + [text for own, text, _ in CASES if own == form]))
    for fragment in data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=10)):
        place = data.draw(st.integers(0, len(text)))
        text = text[:place] + fragment + text[place:]
    whole = parsed(form, text)
    assert parsed(form, text, data.draw(st.lists(st.integers(0, len(text))))) == whole
    assert parsed(form, text, range(len(text))) == whole


@given(st.text().filter(lambda text: "<" not in text))
def test_an_xml_string_arrives_unchanged(value):
    text = f"<tool_call><function=weather><parameter=city>\n{value}\n</parameter></function></tool_call>"
    assert json.loads(parsed("qwen-xml", text, range(len(text)))[1].text) == {"city": value}


@pytest.mark.parametrize(
    ("marks", "form"),
    [
        ("tools <tool_call>", "hermes"),
        ("tools <tool_call> <function=", "qwen-xml"),
        ('tools ipython "parameters"', "llama3"),
        ("tools [TOOL_CALLS]", "mistral"),
        ("tools [TOOL_CALLS] [ARGS]", "mistral-args"),
        ("tools <tool_call> <arg_key>", "glm"),
        ("tools <|tool_call>", "gemma"),
        ("<|channel|>final<|message|>", "harmony"),
        ("messages", "prompted"),
    ],
)
def test_the_template_shows_the_format(marks, form):
    assert type(detect_tool_format(marks)) is type(FORMATS[form])


def test_harmony_without_tools_or_after_a_prefill():
    reply = "<|channel|>analysis to=python<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>One."
    assert OutputParser("<|start|>assistant", HarmonyFormat()).push(reply, last=True) == [
        ("reasoning", "\n\npython: 1"),
        ("text", "One."),
    ]
    assert OutputParser("<|message|>It is", HarmonyFormat()).push(" one.", last=True) == [("text", " one.")]


@given(st.data())
@pytest.mark.parametrize(
    ("prompt_end", "reply", "parts"),
    [
        ("assistant\n", "\n<think>\na < b\n\nso\n</think>\n\nYes </think> ", ("a < b\n\nso", "Yes </think> ")),
        ("<think>\n", "why</think>\nbecause", ("why", "because")),
        ("<think>\n\n</think>\n\n", " plain <think>", ("", " plain <think>")),
        ("", "<think>cut off </thi", ("cut off </thi", "")),
        ("", " <thin", ("", " <thin")),
        ("<think>", "<think>\nwhy</think>\n</think>\nbecause", ("why", "because")),
        ("</think>", "</think>\nbecause", ("", "because")),
        ("", "<think>a</think>\n<think>b</think>c", ("a\n\nb", "c")),
    ],
)
def test_reasoning_is_split_alike_wherever_the_text_is_cut(prompt_end, reply, parts, data):
    cuts = data.draw(st.lists(st.integers(0, len(reply))))
    found = dict(parse(HermesFormat(), prompt_end, (), reply, cuts)[0])
    assert (found.get("reasoning", ""), found.get("text", "")) == parts


@pytest.mark.parametrize(
    ("form", "steps"),
    [
        ("hermes", [("<thi", None), ("nk>a", True), ("</think>b", False)]),
        ("hermes", [("\n", None), ("b", False)]),
        ("glm", [("<think><tool_call>clock", True), ("</tool_call>", None), ("Or not.", True), ("</think>", False)]),
        ("muse", [(" to=se", None), ("lf<|message|>a", True), ("<|eom|>", None), ("to=user<|message|>", False)]),
        (
            "harmony",
            [("<|channel|>analysis<|message|>", True), ("a<|end|>", None), ("<|channel|>final<|message|>", False)],
        ),
    ],
)
def test_the_parser_knows_whether_the_model_is_reasoning(form, steps):
    parser = OutputParser("<|start|>assistant", FORMATS[form], TOOLS)
    for text, state in steps:
        parser.push(text)
        assert parser.in_reasoning is state

"""Calls are enforced in each model's own format, and regexes and grammars after its reasoning."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.grammars import STOP, Speaker, allowed_tokens
from support.replies import FAMILIES, TOOLS, WRITE, read_as
from tplocal.core.errors import InputError
from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.grammar_compiler import MAX_GRAMMAR_BRACKETS, MAX_GRAMMAR_RULES

HELLO = [{"role": "user", "content": "Hello"}]
EVERY = pytest.mark.parametrize("name", FAMILIES)
SPELLINGS = pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm", "deepseek-v4", "gemma", "minimax-m3"])
MARKERS = pytest.mark.parametrize("special", [False, True], ids=["as text", "as special tokens"])
STRICT = [WRITE | {"strict": True}, TOOLS[1]]
BOUNDED = {
    "type": "object",
    "properties": {
        "n": {"$ref": "#/definitions/small"},
        "word": {"type": "string", "pattern": "^[a-c]{2}$|^z$"},
        "unit": {"enum": ["1", "a b", 2]},
        "day": {"type": "string", "format": "date"},
        "maybe": {"anyOf": [{"type": "string", "pattern": "^x{1,3}$", "minLength": 2}, {"type": "null"}]},
        "tree": {"$ref": "#/definitions/tree"},
    },
    "required": ["n", "word"],
    "definitions": {
        "small": {"type": "integer", "minimum": 0, "maximum": 9},
        "tree": {
            "type": "object",
            "properties": {
                "on": {"type": "boolean"},
                "below": {"type": "array", "items": {"$ref": "#/definitions/tree"}, "maxItems": 1},
                "few": {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 3},
            },
            "required": ["on"],
        },
    },
}


def speaker_for(name, special=True):
    return Speaker(FAMILIES[name].marks, special)


def forced(parameters, **more):
    return ChatRequest(HELLO, [{"name": "write", "parameters": parameters, **more}], ["write"], False)


@EVERY
@MARKERS
def test_a_forced_call_is_in_the_models_own_format(name, special):
    family = FAMILIES[name]
    speaker = speaker_for(name, special)
    call = family.calling('a < b\n"</parameter>"')

    def refused(text):
        return speaker.refused(ChatRequest(HELLO, TOOLS, ["write"]), text, family.prompt_end)

    assert refused(call) is None
    assert refused(family.thought + call) is None
    assert refused("Hello") == "Hello"
    assert refused(call.replace("write", "clock"))
    assert refused(call.replace("days", "weeks"))
    assert refused(call.replace(">3", ">x").replace("\n3", "\nx").replace(":3", ":x").replace(" 3", " x"))
    assert refused(call.replace("days", "text"))


@EVERY
@MARKERS
def test_whatever_a_grammar_lets_through_is_read_as_a_valid_call(name, special):
    speaker = speaker_for(name, special)
    family = FAMILIES[name]
    start = speaker.matcher(forced(BOUNDED, strict=True), family.prompt_end)
    assert speaker.say(start, family.thought) is None
    for seed in range(4):
        _, (called, arguments) = read_as(
            name, family.thought + speaker.babble(start.copy(), seed), forced(BOUNDED).tools
        )
        assert called == "write"
        assert arguments.keys() <= BOUNDED["properties"].keys()
        jsonschema.validate(arguments, BOUNDED, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma"])
@pytest.mark.parametrize("num_others", [0, 70])
def test_tagged_arguments_come_in_any_order_and_none_that_is_required_is_missing(name, num_others):
    properties = dict(reversed(WRITE["parameters"]["properties"].items()))
    properties |= {f"other{index}": {} for index in range(num_others)}
    call = FAMILIES[name].calling("x")
    speaker = speaker_for(name)
    assert speaker.refused(forced({"properties": properties, "required": ["days"]}), call) is None
    assert speaker.refused(forced({"properties": properties, "required": ["days", "more"]}), call)
    assert (speaker.refused(forced({"properties": properties, "required": list(properties)}), call) is None) == (
        not num_others
    )


@pytest.mark.parametrize("name", ["qwen-xml", "seed", "minimax", "muse"])
def test_an_enforced_value_may_quote_its_closing_tag(name):
    family = FAMILIES[name]
    speaker = speaker_for(name)
    tag = re.search(r"</[\w:]*parameter>", family.call)[0]
    request = ChatRequest(HELLO, STRICT, ["write"])
    for value in (tag, f"<a>{tag}</a>", f"{tag}\n<b>{tag}\n</fun>", f"a\n{tag}\nb"):
        assert speaker.refused(request, family.calling(value), family.prompt_end) is None
    # A model that would end the call early is not let into a value that never ends.
    request = forced(WRITE["parameters"] | {"required": ["path", "text"]})
    early = family.calling("x").partition("a.txt")[0] + f"a.txt\n{tag}\n</"
    assert speaker.refused(request, early, family.prompt_end) == "/"


AWKWARD = [
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "format": "uint64"},
    {"type": "number", "maximum": 1.7976931348623157e308},
    {"$ref": "#/$defs/missing"},
    {"$ref": "other.json"},
    {"type": ["integer", "string"], "pattern": "^(?!x)"},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "int", "required": True},
    {"type": "integer", "not": {"const": 1}},
]


@SPELLINGS
@pytest.mark.parametrize("days", AWKWARD, ids=range(len(AWKWARD)))
def test_what_cannot_be_enforced_does_not_stop_a_call_or_open_its_object(name, days):
    parameters = {"properties": WRITE["parameters"]["properties"] | {"days": days}, "required": ["days"]}
    speaker = speaker_for(name)
    call = FAMILIES[name].calling("x")
    assert speaker.refused(forced(parameters), call) is None
    assert speaker.refused(forced(parameters), call.replace("text", "more"))
    unforced = ChatRequest(HELLO, forced(parameters, strict=True).tools)
    assert speaker.refused(unforced, call) is None


@SPELLINGS
@pytest.mark.parametrize(
    ("days", "words"),
    [({"$ref": "#/$defs/missing"}, "missing"), ({"type": "array", "uniqueItems": True}, "uniqueItems")],
)
def test_a_strict_tool_that_is_forced_is_refused_by_name_of_the_fault(name, days, words):
    with pytest.raises(InputError, match=words):
        speaker_for(name).matcher(forced({"properties": {"days": days}}, strict=True))


@SPELLINGS
def test_objects_are_closed_as_a_whole_unless_they_say_otherwise(name):
    speaker = speaker_for(name)
    call = FAMILIES[name].calling("x")
    path, text, days = ({"properties": {key: value}} for key, value in WRITE["parameters"]["properties"].items())
    assert speaker.refused(forced({"allOf": [path, {"$ref": "#/$defs/a"}, days], "$defs": {"a": text}}), call) is None
    assert speaker.refused(forced({"$ref": "#/$defs/a", "$defs": {"a": WRITE["parameters"]}}), call) is None
    assert speaker.refused(forced({"anyOf": [days, WRITE["parameters"]]}), call) is None
    assert speaker.refused(forced(path | {"additionalProperties": True}), call) is None
    for closed in (None, {"type": "object"}, path, {"allOf": [path, text]}, {"anyOf": [path, text, days]}):
        assert speaker.refused(forced(closed), call)


@EVERY
@MARKERS
def test_a_strict_tool_is_enforced_from_its_marker_on(name, special):
    family = FAMILIES[name]
    speaker = speaker_for(name, special)
    matcher = speaker.matcher(ChatRequest(HELLO, STRICT), family.prompt_end)
    assert speaker.say(matcher, family.thought + "Any {text}. ") is None
    assert matcher.free_text
    assert allowed_tokens(matcher) == list(range(speaker.tokenizer.size))

    call = family.calling("x")
    start, key, rest = call.partition("days")
    for _ in range(2):
        assert speaker.say(matcher, start) is None
        assert not matcher.free_text
        assert STOP not in allowed_tokens(matcher)
        assert speaker.say(matcher.copy(), "weeks") == "weeks"
        assert speaker.say(matcher, f"{key}{rest}\nMore text. ") is None
        assert matcher.free_text
    if name != "llama3":  # which has no marker
        assert speaker.say(matcher.copy(), call.replace("write", "wipe"))
    # A tool that is not strict takes any arguments, and those may quote a call.
    other = family.calling("<function=NAME>").replace("write", "clock").replace("NAME", "write")
    assert speaker.say(matcher, other) is None


@MARKERS
def test_in_the_reasoning_only_a_call_to_a_strict_tool_is_a_trigger(special):
    speaker = speaker_for("qwen-xml", special)
    request = ChatRequest(HELLO, STRICT)
    for prompt_end, opening in (("<think>\n", ""), ("", "<think>")):
        assert speaker.refused(request, f"{opening}Use <tool_call> tags.</think>", prompt_end) is None
        assert speaker.refused(request, f"{opening}Hm.</think><tool_call> tags", prompt_end) == " tags"
        assert speaker.refused(request, f"{opening}<function=write>\n<parameter=zone>", prompt_end) == "zone>"


@EVERY
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"(yes|no)/\d{2}"},
        {"grammar": 'start: answer "/" NUMBER\nanswer: "yes" | "no"\nNUMBER: /[0-9]{2}/'},
        {"grammar": 'root ::= answer "/" [0-9] [0-9]\nanswer ::= "yes" | "no"'},
    ],
    ids=["regex", "lark", "gbnf"],
)
def test_a_regex_or_a_grammar_holds_the_answer_after_any_reasoning(name, constraint):
    family = FAMILIES[name]
    speaker = speaker_for(name)
    matcher = speaker.matcher(ChatRequest(HELLO, **constraint), family.prompt_end)
    assert speaker.say(matcher, family.thought) is None
    assert not matcher.free_text
    thought, (kind, answer) = read_as(name, family.thought + speaker.babble(matcher, 0), tools=())
    assert (thought, kind) == (("reasoning", "Hm."), "text")
    assert re.fullmatch(r"(yes|no)/[0-9]{2}", answer)


def chain(length, depth=0, last='"b"'):
    links = (f'r{index}: {"(" * depth}"a" r{index + 1}{")?" * depth}\n' for index in range(length))
    return f"start: r0\n{''.join(links)}r{length}: {last}"


def inline_json(links):
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(links)} | {str(links): {"const": 1}}
    return "%json " + json.dumps({"$ref": "#/$defs/0", "$defs": definitions})


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"regex": "(a"}, "regex cannot be enforced.*unclosed"),
        ({"regex": "(?!a)b"}, "look-around"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced.*missing"),
        ({"grammar": "nonsense"}, "neither Lark"),
        ({"grammar": chain(MAX_GRAMMAR_RULES)}, "rules"),
        ({"grammar": chain(400, depth=25)}, "brackets"),
        ({"grammar": chain(1, last=inline_json(1000))}, "too many references"),
        ({"grammar": chain(1, last='"a"? ' * 20_000)}, "64"),
    ],
)
def test_a_bad_regex_or_grammar_is_named(constraint, words):
    with pytest.raises(InputError, match=words):
        speaker_for("hermes").matcher(ChatRequest(HELLO, **constraint)).bitmask()


def test_the_deepest_grammar_that_is_allowed_fits_a_threads_stack():
    length = MAX_GRAMMAR_RULES - 2
    request = ChatRequest(HELLO, grammar=chain(length, MAX_GRAMMAR_BRACKETS // length, inline_json(199)))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(Speaker("", False).refused, request, "a" * length + "1").result() is None


def test_a_tuple_too_long_to_enforce_does_not_stop_a_call():
    parameters = {"properties": WRITE["parameters"]["properties"] | {"row": {"prefixItems": [{}] * 12_000}}}
    assert speaker_for("gemma").refused(forced(parameters), FAMILIES["gemma"].calling("x")) is None

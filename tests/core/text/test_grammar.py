"""Whatever a grammar lets through is read back as what was asked for."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import tokenizers

from support.checkpoints import edit_json, save_byte_tokenizer
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.errors import InputError
from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.codec import Codec
from tplocal.core.text.grammar_schema import MAX_REFERENCE_DEPTH
from tplocal.core.text.parsers.output_parser import OutputParser, visible_markers
from tplocal.core.text.parsers.parts import merge_parts

SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/small"}, "s": {"type": "string", "maxLength": 3}},
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}},
}
TOOLS = [{"name": "a.b", "parameters": SCHEMA}, {"name": "other"}]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=["as text", "as special tokens"])
def codec_for(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen2"), tmp_path_factory.mktemp("markers") / "model")
    if request.param == "as special tokens":
        save_byte_tokenizer(folder, size=258)  # which leaves the markers room in the vocabulary
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(sorted(visible_markers(lambda marker: True)))
        tokenizer.add_special_tokens(["<|return|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", eos_token="<|return|>")
        edit_json(folder / "config.json", eos_token_id=None)
        (folder / "generation_config.json").unlink()
    return lambda marks, end="": Codec(resolve(str(folder)), f"{{# {marks} #}}{{{{ messages[0].content }}}}{end}")


def chain(links, depth):
    def link(place):
        schema = {"$ref": f"#/$defs/{place + 1}"}
        for _ in range(depth):
            schema = {"type": "array", "items": schema, "maxItems": 1}
        return schema

    return {
        "$ref": "#/$defs/0",
        "$defs": {str(place): link(place) for place in range(links)} | {str(links): {"const": 1}},
    }


def random_answer(codec, request, seed, opening=""):
    prompt = codec.encode_chat(request)
    grammar, numbers = codec.grammar_matcher(request, prompt), random.Random(seed)
    given, tokens = codec.encode(opening, add_special_tokens=False), []
    while not codec.stop_tokens.intersection(tokens[-1:]):
        bits = int.from_bytes(grammar.bitmask(), "little")
        allowed = [token for token in range(bits.bit_length()) if bits >> token & 1]
        tokens.append(given.pop(0) if given else numbers.choice(allowed))
        grammar.accept_token(tokens[-1])
    parser = OutputParser(codec.prompt_end(prompt), codec.tool_format, request.tools)
    return merge_parts(parser.push(codec.decode(tokens), last=True))


@pytest.mark.parametrize(
    "marks",
    ["", "tools <tool_call> <function=", "tools ipython parameters", "tools [TOOL_CALLS]", "tools [TOOL_CALLS][ARGS]"],
)
def test_a_forced_call_is_valid_in_every_format(codec_for, marks):
    codec = codec_for(marks)
    for seed in range(10):
        parallel = bool(seed % 2)
        parts = random_answer(codec, ChatRequest(HELLO, TOOLS, ["a.b"], parallel), seed)
        assert parts[::2] == [("call", "a.b")] * (len(parts) // 2 if parallel else 1)
        for _, arguments in parts[1::2]:
            jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize("depth", [1, 8, 55])
def test_the_deepest_schema_that_is_allowed_fits_a_threads_stack(codec_for, depth):
    request = ChatRequest(HELLO, json_schema=chain((MAX_REFERENCE_DEPTH - 1) // (depth + 3), depth))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(random_answer, codec_for(""), request, 0).result()[0].text.startswith("[")


@pytest.mark.parametrize("codec_for", ["as special tokens"], indirect=True)
@pytest.mark.parametrize(
    ("marks", "end", "opening"),
    [
        ("<|channel|><|message|>", "<|start|>assistant", "<|channel|>analysis<|message|>a {<|end|>"),
        ("tools <|tool_call> <channel|>", "", "<|channel>thought\na {<channel|>"),
    ],
)
def test_harmony_and_gemma_reason_before_a_forced_call_or_a_schema(codec_for, marks, end, opening):
    codec = codec_for(marks, end)
    for seed in range(5):
        thought, call, arguments = random_answer(codec, ChatRequest(HELLO, TOOLS, ["a.b"], False), seed, opening)
        assert (thought, call) == (("reasoning", "a {"), ("call", "a.b"))
        thought, document = random_answer(codec, ChatRequest(HELLO, json_schema=SCHEMA), seed, opening)
        for part in (arguments, document):
            jsonschema.validate(json.loads(part.text), SCHEMA)


def test_a_pattern_that_cannot_be_enforced_does_not_stop_a_forced_call(codec_for):
    schema = SCHEMA | {"properties": {"n": {"type": "string", "pattern": "^(?!x)", "maxLength": 2}}}
    request = ChatRequest(HELLO, [{"name": "f", "parameters": schema}], ["f"], parallel_tool_calls=False)
    assert json.loads(random_answer(codec_for(""), request, 0)[1].text).keys() == {"n"}


@pytest.mark.parametrize(("end", "opening"), [("<think>\n", "a {\n</think>\n\n"), ("", "<think>a {</think>")])
def test_reasoning_stays_free_before_a_schema(codec_for, end, opening):
    thought, answer = random_answer(codec_for("</think>", end), ChatRequest(HELLO, json_schema=SCHEMA), 0, opening)
    assert thought == ("reasoning", "a {")
    jsonschema.validate(json.loads(answer.text), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#"}, "no value satisfies it"),
        ({"$ref": "elsewhere.json"}, "elsewhere.json"),
        ({"type": "string", "pattern": "^(?!x)"}, "look-around"),
        (chain(1000, 1), "too many references"),
    ],
)
def test_what_cannot_be_enforced_is_named(codec_for, schema, words):
    with pytest.raises(InputError, match=words):
        random_answer(codec_for(""), ChatRequest(HELLO, json_schema=schema), 0)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True},
        {"type": "string", "maxLength": 2, "pattern": "^(?!x)"},
    ],
)
def test_a_schema_that_is_not_strict_keeps_what_can_be_enforced(codec_for, value):
    def schema(value):
        return {"type": "object", "properties": {"n": value}, "required": ["n"], "additionalProperties": False}

    request = ChatRequest(HELLO, json_schema=schema(value), strict_schema=False)
    [answer] = random_answer(codec_for(""), request, 0)
    jsonschema.validate(json.loads(answer.text), schema({"type": value["type"]}))

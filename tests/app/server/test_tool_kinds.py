"""A tool that the client runs is offered as a function and answered in its own kind. The rest are left out."""

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from support.dialects import ASK, PATH_SCHEMA, READERS, call
from support.scripted_api import CutOff

READ = {"type": "function", "name": "read", "parameters": PATH_SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
HOSTED = [{"type": "web_search"}, {"type": "image_generation"}, {"type": "tool_search"}]
DIFF = '*** Begin\n+"é"\n*** End'


def respond(model, **request):
    """The output, which must be valid, and the same streamed or not."""
    request = {"model": "any", "input": [ASK]} | request
    whole = Response.model_validate(model.gpt.responses.create(**request).to_dict())
    done = [each.item for each in model.gpt.responses.create(stream=True, **request) if hasattr(each, "item")][1::2]
    without_ids = [[item.model_dump(exclude={"id", "call_id"}) for item in items] for items in (whole.output, done)]
    assert without_ids[0] == without_ids[1]
    return whole.output


def head(prompt):
    return prompt.partition("<|end|>")[0]


def test_codex_brings_its_tools_in_an_item(model):
    model.says = call("patch", input=DIFF) + call("files.read", path="a")
    space = {"type": "namespace", "name": "files", "description": "", "tools": [READ]}
    tools = {"type": "additional_tools", "role": "developer", "tools": [PATCH, space, *HOSTED]}
    patch, read = respond(model, input=[tools, {"role": "developer", "content": "Rules."}, ASK])
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", DIFF)
    assert (read.type, read.namespace, read.name) == ("function_call", "files", "read")
    assert "start: X" in head(model.prompt)
    assert not [tool for tool in HOSTED if tool["type"] in model.prompt]


@pytest.mark.parametrize(
    ("kind", "field", "arguments", "result"),
    [
        ("local_shell", "action", {"command": ["ls", "-l"]}, "listed"),
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "listed", "stderr": "", "outcome": {"type": "timeout"}}]),
        ("apply_patch", "operation", {"type": "create_file", "path": "a", "diff": "+x"}, "listed"),
    ],
)
def test_openais_built_in_tools_make_a_round_trip(model, kind, field, arguments, result):
    model.says = call(kind, **arguments)
    [item] = respond(model, tools=[{"type": kind}])
    assert item.type == f"{kind}_call"
    assert getattr(item, field).to_dict().items() >= arguments.items()
    output = {"type": f"{kind}_call_output", "call_id": item.call_id, "output": result}
    respond(model, tools=[{"type": kind}], input=[ASK, item, output])
    assert "listed" in model.prompt.partition(f"{model.says}<|end|><|start|>tool: ")[2]


def test_arguments_that_do_not_fit_a_built_in_tool_come_as_a_function_call(model):
    model.says = call("shell", commands=7)
    [item] = respond(model, tools=[{"type": "shell"}])
    assert (item.type, item.name, item.arguments) == ("function_call", "shell", '{"commands": 7}')


def test_the_start_of_a_cut_off_input_cannot_be_run(model):
    model.says = CutOff('<tool_call>{"name": "patch", "arguments": {"input": "rm -r build')
    [item] = respond(model, tools=[PATCH])
    assert (item.status, item.input) == ("incomplete", '{"input": "rm -r build')


def test_a_tool_that_codex_finds_is_described_in_place(model):
    model.says = call("tool_search", query="files")
    tools = [SEARCH, READ | {"defer_loading": True}]
    [search] = respond(model, tools=tools)
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "files"})
    before = model.prompt
    assert '"read"' not in before

    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": tools[1:]}
    model.says = call("read", path="a")
    [read] = respond(model, tools=tools, input=[ASK, search, found])
    assert (read.type, read.name) == ("function_call", "read")
    assert model.prompt.startswith(before)
    assert '"read"' in model.prompt


def test_a_choice_of_a_hosted_tool_gets_a_plain_answer(model):
    [message] = respond(model, tools=HOSTED, tool_choice={"type": "image_generation"})
    assert message.content[0].text == "Done."
    search = {"type": "web_search_20250305", "name": "web_search"}
    choice = {"type": "tool", "name": "web_search"}
    answer = model.claude.messages.create(model="any", messages=[ASK], max_tokens=9, tools=[search], tool_choice=choice)
    assert answer.content[0].text == "Done."


def test_a_custom_tool_in_chat_completions(model):
    model.says = call("patch", input=DIFF)
    request = {"model": "any", "messages": [ASK], "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    [choice] = ChatCompletion.model_validate(model.gpt.chat.completions.create(**request).to_dict()).choices
    assert choice.message.tool_calls[0].custom.input == DIFF
    chunks = model.gpt.chat.completions.create(stream=True, **request)
    [streamed] = [each.to_dict() for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert streamed["custom"] == {"name": "patch", "input": DIFF}


@pytest.mark.parametrize(
    ("choice", "offered", "forced"),
    [
        ({"type": "auto"}, ["one", "two"], False),
        ("none", [], False),
        ("any", ["one", "two"], True),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "two"}}]}},
            ["two"],
            False,
        ),
    ],
)
def test_each_spelling_of_tool_choice(model, choice, offered, forced):
    tools = [{"type": "function", "function": {"name": name}} for name in ("one", "two")]
    model.gpt.chat.completions.create(model="any", messages=[ASK], tools=tools, tool_choice=choice, max_tokens=1)
    assert [name for name in ("one", "two") if f'"{name}"' in model.prompt] == offered
    assert (model.request.grammar_bitmask is not None) == forced


def test_anthropics_built_in_tools_are_described_or_left_out(model):
    model.says = call("bash", command="ls")
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "code_execution_20250825", "name": "code_execution"},
    ]
    [use] = model.claude.messages.create(model="any", messages=[ASK], max_tokens=99, tools=tools).content
    assert (use.type, use.name, use.input) == ("tool_use", "bash", {"command": "ls"})
    assert all(word in head(model.prompt) for word in ("restart", "old_str", "new_path"))
    assert "code_execution" not in model.prompt


DEFERRED = {"name": "read", "description": "Reads a file.", "input_schema": PATH_SCHEMA, "defer_loading": True}
REFERENCE = {"type": "tool_reference", "tool_name": "read"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "read"}}
DEFINITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": DEFERRED}}


@pytest.mark.parametrize(
    ("declared", "loading"),
    [
        (
            [DEFERRED],
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [REFERENCE]}]},
        ),
        ([DEFERRED], {"role": "system", "content": [ADDITION]}),
        ([], {"role": "system", "content": [DEFINITION]}),
    ],
    ids=["reference", "addition", "definition"],
)
def test_a_tool_that_claude_code_loads_is_described_in_place(model, declared, loading):
    options = {"model": "any", "max_tokens": 99, "tools": [{"name": "find", "input_schema": {}}, *declared]}
    model.claude.messages.create(messages=[ASK], **options)
    before = model.prompt
    assert "Reads a file." not in before

    model.says = call("read", path="a")
    finding = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}]}
    [use] = model.claude.messages.create(messages=[ASK, finding, loading], **options).content
    assert (use.name, use.input) == ("read", {"path": "a"})
    assert model.prompt.startswith(before)
    assert "Reads a file." in model.prompt


def test_legacy_functions_are_answered_with_one_function_call(model):
    model.says = call("read", path="a") + call("read", path="b")
    request = {"model": "any", "messages": [ASK], "functions": [{"name": "read", "parameters": PATH_SCHEMA}]}
    [choice] = ChatCompletion.model_validate(model.gpt.chat.completions.create(**request).to_dict()).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "read", "arguments": '{"path": "a"}'}

    chunks = [chunk.choices[0] for chunk in model.gpt.chat.completions.create(**request, stream=True)]
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("read", '{"path": "a"}')
    assert chunks[-1].finish_reason == "function_call"

    history = [ASK, choice.message.to_dict(), {"role": "function", "name": "read", "content": "Empty"}]
    model.gpt.chat.completions.create(**request | {"messages": history})
    assert f"{call('read', path='a')}<|end|><|start|>tool: Empty<|end|>" in model.prompt


def test_a_legacy_function_call_forces_or_forbids_the_call():
    functions = {"functions": [{"name": "read"}, {"name": "write"}]}
    assert READERS["chat"](functions | {"function_call": {"name": "write"}}).required_tools == ["write"]
    assert READERS["chat"](functions | {"function_call": "none"}).tools == []

"""The shapes in which Claude Code, Codex and opencode send a task, step by step. The words are ours.

`tests/benchmarks/coding_agents.py --keep FOLDER` saves the real requests. Each word that starts with W must reach the
model.
"""

import json
import re

import pytest

from support.checkpoints import save_tiny
from support.dialects import TEMPLATE, scripted_model
from support.templates import PUBLISHED

# Without the note of the effort, which would end each prompt and be missing from the next.
OWN_TEMPLATE = TEMPLATE.replace("(effort {{ reasoning_effort }})", "")
PIXELS = "iVBORw0KGgo"
CUT_OFF = '{"path": "Wcut'
LARGEST = 2**53 - 1
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "limit": {"type": "integer", "minimum": -LARGEST, "exclusiveMinimum": 0, "maximum": LARGEST},
    },
    "required": ["path"],
    "additionalProperties": False,
}


def claude():
    """A system message follows the task, and a deferred tool joins the list in the step that loads it."""

    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    def step(number, arguments, content, **flags):
        thinking = {"type": "thinking", "thinking": f"Wthought{number}", "signature": "tplocal"}
        use = {"type": "tool_use", "id": f"toolu_{number}", "name": "Read", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content, **flags}
        return [{"role": "assistant", "content": [thinking, use]}, {"role": "user", "content": [result]}]

    image = {"type": "image", "source": {"type": "base64", "data": PIXELS, "media_type": "image/png"}}
    steps = [
        [{"role": "user", "content": [text("Wreminder"), text("Wtask")]}, {"role": "system", "content": "Wfolder"}],
        step(1, {"path": "Wfile"}, "1\tWline", is_error=False),
        step(2, {"path": "Wpicture"}, [image]),
        step(3, {"__unparsedToolInput": {"raw": CUT_OFF, "len": len(CUT_OFF)}}, "Wunparsed", is_error=True),
        step(4, {"path": "Wsearch"}, [{"type": "tool_reference", "tool_name": "Notebook"}]),
    ]
    tools = [
        {"name": "Read", "description": "Wtool", "input_schema": SCHEMA},
        {"name": "Placeholder", "description": "Never loaded", "input_schema": SCHEMA, "defer_loading": True},
    ]
    loaded = {"name": "Notebook", "description": "Wloaded", "input_schema": SCHEMA, "defer_loading": True}
    messages = []
    for added in steps:
        messages += added
        yield {
            "system": [text("Wrole"), text("Wrules")],
            "messages": messages,
            "tools": [loaded, *tools] if added is steps[-1] else tools,
            "metadata": {"user_id": '{"session_id": "1"}'},
            "max_tokens": 16_384,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }


def codex():
    """Its instructions are developer messages, and some of its tools lie in namespaces."""

    def message(role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": f"msg_{texts[0].lower()}", "role": role, "content": content}

    def step(number, arguments, output, status="completed"):
        thought = [{"type": "reasoning_text", "text": f"Wthought{number}"}]
        call = {"type": "function_call", "id": f"fc_{number}", "status": status, "name": "read", "arguments": arguments}
        return [
            {"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": thought, "encrypted_content": None},
            call | {"call_id": f"call_{number}"},
            {"type": "function_call_output", "id": f"fco_{number}", "call_id": f"call_{number}", "output": output},
        ]

    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}", "detail": "high"}
    opening = [message("developer", "Wrole"), message("developer", "Wskills", "Wpermissions")]
    steps = [
        [*opening, message("user", "Wfolder"), message("user", "Wtask")],
        step(1, '{"path": "Wfile"}', "Wline\n"),
        step(2, '{"path": "Wpicture"}', [image]),
        step(3, CUT_OFF, "Wunparsed", "incomplete"),
    ]
    tool = {"type": "function", "name": "read", "description": "Wtool", "strict": False, "parameters": SCHEMA}
    namespace = {"type": "namespace", "name": "goals", "description": "", "tools": [tool | {"description": "Winner"}]}
    items = []
    for added in steps:
        items += added
        yield {
            "input": items,
            "tools": [tool, namespace],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "1",
            "client_metadata": {"x-codex-turn-metadata": '{"turn_id": "1", "request_kind": "turn"}'},
        }


def opencode():
    """A user message follows an image's result, and a cut-off call returns as one to a tool that is not offered."""

    def step(number, name, arguments, content):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        return [
            {"role": "assistant", "content": "", "reasoning_content": f"Wthought{number}", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"call_{number}", "content": content},
        ]

    attached = {"role": "user", "content": [{"type": "text", "text": text} for text in ("Wattached", "Wno image")]}
    steps = [
        [{"role": "system", "content": "Wrole"}, {"role": "user", "content": "Wtask"}],
        step(1, "read", '{"path":"Wfile"}', "1: Wline"),
        [*step(2, "read", '{"path":"Wpicture"}', "Wread"), attached],
        step(3, "invalid", json.dumps({"tool": "read", "error": CUT_OFF}), "Wunparsed"),
    ]
    tools = [{"type": "function", "function": {"name": "read", "description": "Wtool", "parameters": SCHEMA}}]
    options = {"tool_choice": "auto", "max_tokens": 16_384, "stream_options": {"include_usage": True}}
    messages = []
    for added in steps:
        messages += added
        yield {"messages": messages, "tools": tools, **options}


@pytest.fixture(scope="module", params=["own", "trl__qwen3_8.jinja"])
def model(request, tmp_path_factory):
    published = PUBLISHED / request.param
    if request.param != "own" and not published.exists():
        pytest.skip("needs the published templates")
    template = OWN_TEMPLATE if request.param == "own" else published.read_text()
    folder = save_tiny(tmp_path_factory.mktemp("long"), "mistral", max_position_embeddings=8192, sliding_window=None)
    with scripted_model(folder, context=8192, chat_template=template) as model:
        yield model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "agent"),
    [("/v1/messages?beta=true", claude), ("/v1/responses", codex), ("/v1/chat/completions", opencode)],
)
def test_each_step_is_answered_loses_no_text_and_extends_the_last_prompt(model, path, agent):
    last_prompt = ""
    for body in agent():
        response = model.http.post(path, json={"model": "any", "stream": True, **body})
        assert response.status_code == 200
        assert '"error":{' not in response.text
        assert [word for word in re.findall(r"W[a-z]+\d?", json.dumps(body)) if word not in model.prompt] == []
        assert PIXELS not in model.prompt
        assert model.prompt.startswith(last_prompt)
        assert model.prompt != last_prompt
        last_prompt = model.prompt

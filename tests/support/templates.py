"""Chat templates of our own, each with rules that published ones have, and those where they are at hand."""

from pathlib import Path

import pytest

# They are not ours to commit, so there are none without this folder.
PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "templates"
# One of each family that we run. The others need --thorough.
_USUAL = ("gemma3", "gemma4_v10", "gptoss", "llama3_1", "qwen3_8", "qwen3_coder", "mistral_medium_3_5")

_TOOLS = "{% if tools %}<|start|>tools: {{ tools | tojson }}<|end|>{% endif %}"
_CUE = "{% if add_generation_prompt %}<|start|>assistant: {% endif %}"
_JSON_CALL = '<tool_call>{"name": "{{ call.function.name }}", "arguments": ARGUMENTS}</tool_call>'
_CALL = _JSON_CALL.replace("ARGUMENTS", "{{ dict(call.function.arguments.items()) | tojson }}")


def _refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"


def _template(*rules, head=_TOOLS, call=_CALL, content="{{ message.content }}"):
    calls = f"{{% for call in message.tool_calls or [] %}}{call}{{% endfor %}}" if call else ""
    turn = f"{''.join(rules)}<|start|>{{{{ message.role }}}}: {content}{calls}<|end|>"
    return f"{head}{{% for message in messages %}}{turn}{{% endfor %}}{_CUE}"


OWN = {
    "lenient": _template(),
    "only alternating turns": _template(
        _refusing("message.role != loop.cycle('user', 'assistant')"), head="", call=None
    ),
    "system first, and a user somewhere": _template(
        _refusing("message.role == 'system' and not loop.first"),
        head="{% for each in messages if each.role == 'user' and not each.content.startswith('<tool_response>') %}"
        "{% else %}{{ raise_exception('No query.') }}{% endfor %}" + _TOOLS,
    ),
    "loses later system messages": _template(
        "{% if message.role == 'system' and not loop.first %}{% continue %}{% endif %}"
    ),
    "a default system message": _template(
        head="{% if not messages | selectattr('role', 'eq', 'system') | list %}Be kind.{% endif %}" + _TOOLS
    ),
    "loses the last message's calls": _template(
        call="{% if message is not sameas messages[-1] %}" + _CALL + "{% endif %}"
    ),
    "one call, without text": _template(
        _refusing("message.tool_calls and message.tool_calls | length > 1"),
        content="{% if not message.tool_calls %}{{ message.content }}{% endif %}",
    ),
    "short ids, nothing empty, no user after a result": _template(
        _refusing("message.role == 'tool' and message.tool_call_id | length != 9"),
        _refusing("not (message.content or message.tool_calls)"),
        _refusing("message.role == 'user' and not loop.first and loop.previtem.role == 'tool'"),
    ),
    "counts all but calls and results as turns": _template(
        "{% if message.role != 'tool' and not message.tool_calls and not (loop.first and message.role == 'system') %}",
        _refusing("(message.role == 'user') != state.user_next"),
        "{% set state.user_next = not state.user_next %}{% endif %}",
        head="{% set state = namespace(user_next=true) %}" + _TOOLS,
    ),
    "parts, and arguments as text": _template(
        call=_JSON_CALL.replace("ARGUMENTS", "{{ '' + call.function.arguments }}"),
        content="{% for part in message.content %}{{ part.text }}{% endfor %}",
    ),
    "walks schemas": _template(
        head="{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }} "
        "{% for name, each in tool.function.parameters.properties.items() %}{{ name + ': ' + each.type }} "
        "{{ each.description }} {% endfor %}{% endfor %}"
    ),
}


def source_of(name):
    if name in OWN:
        return OWN[name]
    path = PUBLISHED / f"{name}.jinja"
    if not path.exists():
        pytest.skip("needs the published templates")
    return path.read_text()


def _published():
    for path in sorted(PUBLISHED.glob("*.jinja")):
        usual = path.stem.removeprefix("trl__") in _USUAL
        yield pytest.param(path.stem, marks=pytest.mark.slow if usual else pytest.mark.thorough)


for_every_template = pytest.mark.parametrize("name", [*OWN, *_published()])

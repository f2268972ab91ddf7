"""A scripted model behind the API, and the official clients of each dialect."""

import json
from contextlib import contextmanager

import anthropic
import openai

from support.api import serving
from support.scripted_api import TextRank, scripted_session
from tplocal.app.server.anthropic.body import MessagesBody
from tplocal.app.server.openai.chat_body import ChatBody
from tplocal.app.server.openai.responses_body import ResponsesBody
from tplocal.app.server.openai.responses_tools import ResponsesTools

# Tools come first and calls are Hermes' JSON, as in Qwen's templates. It shows the reasoning options that it gets.
TEMPLATE = (
    "{% if tools %}<|start|>tools: {% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    'Write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call><|end|>{% endif %}'
    "{% for message in messages %}<|start|>{{ message.role }}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": '
    "{{ dict(call.function.arguments.items()) | tojson }}}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{% if reasoning_effort %}(effort {{ reasoning_effort }}){% endif %}"
    "<|start|>assistant: {% if enable_thinking %}<think>{% endif %}{% endif %}"
)
ASK = {"role": "user", "content": "Go on."}
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def _body(fields):
    return json.dumps({"messages": [ASK], "input": [ASK]} | fields).encode()


# From a request's fields to its `ChatRequest`, without a server.
READERS = {
    "chat": lambda fields: ChatBody.read(_body(fields)).request(),
    "responses": lambda fields: ResponsesBody.read(_body(fields)).request(ResponsesTools()),
    "messages": lambda fields: MessagesBody.read(_body(fields)).request(None),
}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class ScriptedModel(TextRank):
    """It answers with `says`. `prompt` and `request` are those of the latest answer."""

    def __init__(self):
        super().__init__(self._reply)
        self.says = "Done."
        self.prompt = None
        self.request = None

    def _reply(self, prompt):
        self.prompt = prompt
        return self.says

    def _answer(self, request):
        self.request = request
        super()._answer(request)


@contextmanager
def scripted_model(folder, **settings):
    """The model, with `session` and the clients `http`, `gpt` and `claude`."""
    model = ScriptedModel()
    settings = {"chat_template": TEMPLATE} | settings
    with scripted_session(folder, model, **settings) as session, serving(session) as http:
        model.session = session
        model.http = http
        url = str(http.base_url)
        options = {"api_key": "key", "max_retries": 0}
        gpt = openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options)
        claude = anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options)
        with gpt as model.gpt, claude as model.claude:
            yield model

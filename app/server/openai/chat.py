"""POST /v1/chat/completions"""

from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server.bodies import Json
from tplocal.app.server.http import RequestContext, new_id
from tplocal.app.server.openai.chat_body import ChatBody
from tplocal.app.server.openai.choices import Envelope, interleave, token_logprobs
from tplocal.app.server.tools import WholeCall, custom_input, with_whole_calls
from tplocal.core.client.chat import ChatStream
from tplocal.core.text.parsers.parts import merge_parts


async def chat_completions(request: Request) -> Response:
    async with RequestContext(request, ChatBody) as context:
        body = context.body
        answers = await context.start_chat(await context.run_in_thread(body.request), body.sampling(), body.n or 1)
    envelope = Envelope(context, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
    reported = [0] * len(answers)
    custom_tools = body.custom_tools()

    def choice(index: int, content: Json, *, last: bool = False) -> Json:
        logprobs = None
        if body.logprobs:
            fresh = answers[index].generation.choices[reported[index] :]
            reported[index] += len(fresh)
            logprobs = {"content": token_logprobs(context.client.codec, fresh), "refusal": None}
        finish: str | None = answers[index].finish_reason if last else None
        if body.legacy_functions:
            content = {key: _with_function_call(message) for key, message in content.items()}
            finish = "function_call" if finish == "tool_calls" else finish
        return envelope.choice(index, content, logprobs, finish)

    async def chunks() -> AsyncIterator[Json]:
        for index in range(len(answers)):
            yield envelope.choice(index, {"delta": {"role": "assistant", "content": ""}}, None, None)
        async for index, delta in interleave([_deltas(answer, custom_tools) for answer in answers]):
            yield choice(index, {"delta": delta or {}}, last=delta is None)

    if body.stream:
        return envelope.streamed(chunks())
    messages = [await _message(answer, custom_tools) for answer in answers]
    return await context.run_in_thread(
        lambda: envelope.whole([choice(index, {"message": each}, last=True) for index, each in enumerate(messages)])
    )


def _function_call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _custom_call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


def _with_function_call(message: Json) -> Json:
    """A message or a delta, with its one call in the legacy form."""
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"function_call": message["tool_calls"][0]["function"]} if "tool_calls" in message else rest


def _reasoning(text: str) -> Json:
    """Clients know it under one name or the other."""
    return {"reasoning_content": text, "reasoning": text}


async def _deltas(answer: ChatStream, custom_tools: set[str]) -> AsyncIterator[Json]:
    call_index = -1
    async for part in with_whole_calls(answer, custom_tools):
        if isinstance(part, WholeCall):
            call_index += 1
            yield {"tool_calls": [{"index": call_index} | _custom_call(part.name, part.arguments)]}
        elif part.kind == "call":
            call_index += 1
            yield {"tool_calls": [{"index": call_index} | _function_call(part.text, "")]}
        elif part.kind == "arguments":
            yield {"tool_calls": [{"index": call_index, "function": {"arguments": part.text}}]}
        else:
            yield {"content": part.text} if part.kind == "text" else _reasoning(part.text)


async def _message(answer: ChatStream, custom_tools: set[str]) -> Json:
    message: Json = {"role": "assistant", "content": ""}
    calls: list[WholeCall] = []
    for kind, text in merge_parts([part async for part in answer]):
        if kind == "call":
            calls.append(WholeCall(text, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1]._replace(arguments=text)
        elif kind == "text":
            message["content"] += text
        else:
            message |= _reasoning(message.get("reasoning", "") + text)
    if not calls:
        return message
    tool_calls = [_custom_call(*call) if call.name in custom_tools else _function_call(*call) for call in calls]
    return message | {"content": message["content"] or None, "tool_calls": tool_calls}

"""POST /v1/responses. An unstreamed response is the one that the stream's last event carries."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator

from msgspec import Raw
from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server.bodies import Json
from tplocal.app.server.codex_turns import CodexTurns, codex_turn
from tplocal.app.server.errors import http_error, openai_error
from tplocal.app.server.gateway import gateway
from tplocal.app.server.http import RequestContext, event, event_stream, json_response, new_id
from tplocal.app.server.openai.choices import token_logprobs
from tplocal.app.server.openai.responses_body import ResponsesBody
from tplocal.app.server.openai.responses_tools import ResponsesTools
from tplocal.app.server.request_log import note_error
from tplocal.app.server.tools import WholeCall, with_whole_calls
from tplocal.core.client.chat import ChatStream
from tplocal.core.errors import ContextOverflowError
from tplocal.core.text.parsers.parts import Part

# An event's name without "response.", and its fields. Each is encoded before the next changes what it refers to.
_Event = tuple[str, Json]
_STREAMS = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
_ITEM_TYPES = {"text": "message", "reasoning": "reasoning", "call": "function_call", "arguments": "function_call"}


async def responses(request: Request) -> Response:
    context = RequestContext(request, ResponsesBody)
    tools = ResponsesTools()
    starting = await context.start_answer(lambda body: body.request(tools))
    refusal = starting.exception() if starting.done() else None
    # OpenAI reports an overflow inside the stream, and Codex knows it nowhere else.
    if refusal and not (context.body.stream and isinstance(refusal, ContextOverflowError)):
        raise refusal
    writer = _Writer(context, starting, tools, gateway(request).codex_turns)
    if context.body.stream:
        return event_stream(writer.stream(), writer.heartbeat)
    async for _ in writer.events():
        pass
    return json_response(writer.response)


def _usage(input_tokens: int, cached_tokens: int = 0, output_tokens: int = 0, reasoning_tokens: int = 0) -> Json:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }


class _Writer:
    _answer: ChatStream  # once it is submitted

    def __init__(
        self,
        context: RequestContext[ResponsesBody],
        starting: asyncio.Task[ChatStream],
        tools: ResponsesTools,
        codex_turns: CodexTurns,
    ) -> None:
        self._context = context
        self._starting = starting
        self._tools = tools
        self._codex_turns = codex_turns
        body = context.body
        self._turn = codex_turn(body.client_metadata)
        self._output: list[Json] = []
        self._pieces: list[str] = []  # of the open item
        self._reported = 0
        self._sequence_numbers = itertools.count()
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in ("instructions", "max_output_tokens", "temperature", "top_p")},
            "metadata": body.metadata or {},
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }

    def _encoded(self, name: str, fields: Json) -> bytes:
        return event({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)

    def heartbeat(self) -> bytes:
        self._fill_open_item()  # a client may take this response in place of the one that it has put together
        return self._encoded("response.in_progress", {"response": self.response})

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for name, fields in self.events():
                yield self._encoded(f"response.{name}", fields)
        except Exception as error:
            failure = http_error(error)
            details = openai_error(failure)["error"]
            if failure.status < 500:  # OpenAI's SDKs raise at this event, as they would have at the status
                yield self._encoded("error", details | {"type": "error", "error": details})
            code = (failure.code or "invalid_prompt") if failure.status < 500 else "server_error"
            self.response |= {"status": "failed", "error": {"code": code, "message": details["message"]}}
            yield self._encoded("response.failed", {"response": self.response})

    async def events(self) -> AsyncIterator[_Event]:
        for name in ("created", "in_progress"):
            yield name, {"response": self.response}
        try:
            self._answer = await asyncio.shield(self._starting)  # it cleans up by itself when the client leaves
        except ContextOverflowError as overflow:
            if not self._codex_turns.send_on(self._turn):
                raise
            note_error(overflow)
            self.response |= {"status": "completed", "end_turn": False, "usage": _usage(overflow.prompt_tokens)}
            yield "completed", {"response": self.response}
            return
        async for part in with_whole_calls(self._answer, self._tools.non_functions()):
            for each in self._add_whole(part) if isinstance(part, WholeCall) else self._add(part):
                yield each
        cut_off = self._answer.finish_reason == "length"
        generation = self._answer.generation
        status = "incomplete" if cut_off else "completed"
        broken_call = self._output and "call_id" in self._output[-1] and self._answer.finish_reason != "tool_calls"
        for each in self._close("incomplete" if broken_call else status):
            yield each
        if not cut_off:
            self._codex_turns.had_room(self._turn)
        elif self._codex_turns.send_on(self._turn):
            status = "completed"
            self.response["end_turn"] = False
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response["usage"] = _usage(
            generation.prompt_tokens, generation.cached_tokens, len(generation.tokens), self._answer.reasoning_tokens
        )
        yield status, {"response": self.response}

    @property
    def _position(self) -> Json:
        item = self._output[-1]
        position = {"item_id": item["id"], "output_index": len(self._output) - 1}
        return position | {"content_index": 0} if "content" in item else position

    def _add(self, part: Part) -> Iterator[_Event]:
        kind = _ITEM_TYPES[part.kind]
        if part.kind == "call" or not self._output or self._output[-1]["type"] != kind:
            yield from self._close("completed")
            yield from self._open(kind, part.text)
        if part.kind != "call":
            self._pieces.append(part.text)
            extras = {"logprobs": self._fresh_logprobs()} if kind == "message" else {}
            yield f"{_STREAMS[kind]}.delta", self._position | {"delta": part.text} | extras

    def _add_whole(self, call: WholeCall) -> Iterator[_Event]:
        item = self._tools.call_item(call.name, call.arguments)
        if item["type"] == "function_call":
            yield from self._add(Part("call", call.name))
            yield from self._add(Part("arguments", call.arguments))
            return
        yield from self._close("completed")
        item["status"] = "in_progress"
        self._output.append(item)
        begun = item | {"input": ""} if "input" in item else item
        yield "output_item.added", {"output_index": len(self._output) - 1, "item": begun}
        if "input" in item:
            yield "custom_tool_call_input.delta", self._position | {"delta": item["input"]}
            yield "custom_tool_call_input.done", self._position | {"input": item["input"]}

    def _fresh_logprobs(self) -> list[Raw]:
        if not self._context.body.wants_logprobs:
            return []
        choices = self._answer.generation.choices[max(self._reported, self._answer.reasoning_tokens) :]
        self._reported = max(self._reported, self._answer.reasoning_tokens) + len(choices)
        fresh = token_logprobs(self._context.client.codec, choices)
        self._output[-1]["content"][0]["logprobs"] += fresh
        return fresh

    def _open(self, kind: str, name: str) -> Iterator[_Event]:
        item: Json
        if kind == "message":
            item = {"id": new_id("msg_"), "role": "assistant", "content": []}
        elif kind == "reasoning":
            item = {"id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = self._tools.function_call(name)
        item |= {"type": kind, "status": "in_progress"}
        self._output.append(item)
        self._pieces = []
        yield "output_item.added", {"output_index": len(self._output) - 1, "item": item}
        if "content" in item:
            extras: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append({"type": _STREAMS[kind], "text": ""} | extras)
            yield "content_part.added", self._position | {"part": item["content"][0]}

    def _fill_open_item(self) -> None:
        item = self._output[-1] if self._output else {}
        if item.get("content"):
            item["content"][0]["text"] = "".join(self._pieces)
        elif item.get("type") == "function_call":
            item["arguments"] = "".join(self._pieces)

    def _close(self, status: str) -> Iterator[_Event]:
        if not self._output:
            return
        self._fill_open_item()
        item = self._output[-1]
        item["status"] = status
        if "content" in item:
            content = item["content"][0]
            extras = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            yield f"{_STREAMS[item['type']]}.done", self._position | {"text": content["text"]} | extras
            yield "content_part.done", self._position | {"part": content}
        elif item["type"] == "function_call":
            yield (
                "function_call_arguments.done",
                self._position | {"arguments": item["arguments"], "name": item["name"]},
            )
        yield "output_item.done", {"output_index": len(self._output) - 1, "item": item}

"""The OpenAI dialect: models, completions and chat completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from tplocal.app.server.http import HttpError, cancel_when_client_leaves, current_requests, event, http_error, read_body
from tplocal.app.server.openai_schema import Body, ChatBody, CompletionBody
from tplocal.core.errors import TplocalError
from tplocal.core.generation import Generation

router = APIRouter(prefix="/v1")
Json = dict[str, Any]


def _error_body(error: HttpError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code or None}}


def error_response(error: HttpError) -> JSONResponse:
    return JSONResponse(_error_body(error), error.status)


@router.get("/models")
async def models(request: Request) -> JSONResponse:
    plan = current_requests(request).plan
    entry = {"id": plan.checkpoint.name, "object": "model", "created": 0, "owned_by": "tplocal"}
    return JSONResponse({"object": "list", "data": [entry | {"max_model_len": plan.layout.context}]})


@router.post("/completions")
async def completions(request: Request) -> Response:
    body, requests = await read_body(request, CompletionBody), current_requests(request)
    # Encoding a long prompt would hold up every other stream on this loop.
    generation = await asyncio.to_thread(requests.complete, body.single_prompt(), body.sampling())
    return await _Reply(requests.plan.checkpoint.name, body, generation).respond(request)


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    body, requests = await read_body(request, ChatBody), current_requests(request)
    messages = [message.for_template() for message in body.messages]
    generation = await asyncio.to_thread(requests.chat, messages, body.sampling())
    return await _Reply(requests.plan.checkpoint.name, body, generation).respond(request)


class _Reply:
    def __init__(self, model: str, body: Body, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, request: Request) -> Response:
        cancel_when_client_leaves(request, self._generation)
        if self._body.stream:
            return StreamingResponse(
                self._events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        text = "".join([piece async for piece in self._generation])
        content: Json = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return JSONResponse(self._with_choice(content, last=True) | self._usage())

    async def _events(self) -> AsyncIterator[bytes]:
        if self._chat:
            yield event(self._with_choice({"delta": {"role": "assistant", "content": ""}}))
        try:
            async for text in self._generation:
                yield event(self._with_choice({"delta": {"content": text}} if self._chat else {"text": text}))
        except TplocalError as error:
            yield event(_error_body(http_error(error)))
            return
        yield event(self._with_choice({"delta": {}} if self._chat else {"text": ""}, last=True))
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield event(self._envelope | {"choices": []} | self._usage())
        yield b"data: [DONE]\n\n"

    def _with_choice(self, content: Json, *, last: bool = False) -> Json:
        choice = {
            "index": 0,
            **content,
            "logprobs": None,
            "finish_reason": self._generation.finish_reason if last else None,
        }
        if last and self._body.return_token_ids:
            choice["token_ids"] = self._generation.tokens
        return self._envelope | {"choices": [choice]}

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, len(self._generation.tokens)
        return {
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
            }
        }

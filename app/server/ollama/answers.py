"""What /api/chat and /api/generate share: loading, JSON lines or one object, counts and durations."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Generic, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server.bodies import Json
from tplocal.app.server.errors import http_error, ollama_error
from tplocal.app.server.http import RequestContext, event_stream, json_response
from tplocal.app.server.ollama.body import AnswerBody
from tplocal.app.server.ollama.keep_alive import keep_or_unload
from tplocal.app.server.openai.choices import token_logprobs
from tplocal.app.server.tools import WholeCall
from tplocal.core.client.session import Session
from tplocal.core.text.parsers.parts import Part

B = TypeVar("B", bound=AnswerBody)
Piece = Part | WholeCall


def answering_name(session: Session, asked: object) -> str:
    """Clients expect their own spelling back, but a model that stands in for another says who it is."""
    names = session.settings.served_names
    return asked if isinstance(asked, str) and asked.removesuffix(":latest") in names else session.settings.served_name


def nanoseconds(seconds: float) -> int:
    """Never zero, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def joined_text(pieces: list[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Part) and piece.kind == kind)


def _line(data: Json) -> bytes:
    return msgspec.json.encode(data) + b"\n"


class Answer(ABC, Generic[B]):
    """One request's response. A route says how to submit it, and which fields hold its text."""

    def __init__(self, request: Request, schema: type[B]) -> None:
        self.context = RequestContext(request, schema)
        self._arrived_at = self._loaded_at = time.perf_counter()
        self._num_logprobs_sent = 0

    @abstractmethod
    async def submit(self) -> AsyncIterator[Piece]:
        """Called once the model is ready."""

    @abstractmethod
    def content(self, pieces: list[Piece]) -> Json:
        """The fields for the next pieces, of which there may be none."""

    async def closing_fields(self) -> Json:
        """The route's own, for the last object."""
        return {}

    async def respond(self) -> Response:
        starting = await self.context.start(self._start)
        body = self.context.body
        if starting.done():
            starting.result()  # a refusal that comes in time gets its HTTP status
        if body.stream:
            # Clients parse every line, so the heartbeat is an object without text.
            response = event_stream(self._lines(starting), lambda: _line(self._object([])))
            response.headers["Content-Type"] = "application/x-ndjson"
            return response
        if (pieces := starting.result()) is None:
            return json_response(self._object([], done_reason="load" if body.needs_model else "unload"))
        whole = [piece async for piece in pieces]
        return json_response(await self._last_object(whole))

    async def _start(self) -> AsyncIterator[Piece] | None:
        self._loaded_at = time.perf_counter()
        body = self.context.body
        pieces = None if body.is_empty else await self.submit()
        await keep_or_unload(self.context.session, body.keep_alive, is_empty=body.is_empty)
        return pieces

    async def _lines(self, starting: asyncio.Task[AsyncIterator[Piece] | None]) -> AsyncIterator[bytes]:
        try:
            if pieces := await asyncio.shield(starting):  # it cleans up by itself when the client leaves
                async for piece in pieces:
                    yield _line(self._object([piece]) | self._logprobs())
            yield _line(await self._last_object([]))
        except Exception as error:
            yield _line(ollama_error(http_error(error)))

    def _object(self, pieces: list[Piece], done_reason: str = "") -> Json:
        name = answering_name(self.context.session, self.context.body.model)
        ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
        return {"model": name, "created_at": datetime.now(UTC), **self.content(pieces), **ending}

    async def _last_object(self, pieces: list[Piece]) -> Json:
        [generation] = self.context.generations
        fields = self._object(pieces, done_reason="length" if generation.finish_reason == "length" else "stop")
        fields |= await self.closing_fields()
        if self.context.body.logprobs:
            fields |= await self.context.run_in_thread(self._logprobs)
        first_token_seconds = generation.first_token_seconds or 0.0
        return fields | {
            "total_duration": nanoseconds(time.perf_counter() - self._arrived_at),
            "load_duration": nanoseconds(self._loaded_at - self._arrived_at),
            "prompt_eval_count": generation.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token_seconds),
            "eval_count": len(generation.tokens),
            "eval_duration": nanoseconds(generation.seconds - first_token_seconds),
        }

    def _logprobs(self) -> Json:
        """Of the tokens since the last object."""
        if not self.context.body.logprobs:
            return {}
        fresh = self.context.generations[0].choices[self._num_logprobs_sent :]
        self._num_logprobs_sent += len(fresh)
        entries = token_logprobs(self.context.client.codec, fresh)
        return {"logprobs": entries} if entries else {}

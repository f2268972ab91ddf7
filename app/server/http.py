"""What every dialect needs from HTTP: bounded bodies, statuses, and noticing a client that left."""

import asyncio
from typing import TypeVar

import msgspec
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tplocal.core.dispatch import Dispatcher
from tplocal.core.errors import InputError, StoppedError, TplocalError
from tplocal.core.generation import Generation
from tplocal.core.session import Session
from tplocal.core.units import MIB, format_bytes

T = TypeVar("T")

MAX_BODY_BYTES = 16 * MIB
# The event loop keeps only weak references to its tasks.
_watchers: set[asyncio.Task[None]] = set()


class HttpError(TplocalError):
    def __init__(self, status: int, message: str, code: str = "") -> None:
        super().__init__(message, code=code)
        self.status = status


def http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail)
    code = error.code if isinstance(error, TplocalError) else ""
    return HttpError(400 if isinstance(error, InputError) else 503, str(error), code)


def current_requests(request: Request) -> Dispatcher:
    session: Session | None = request.app.state.server.session
    try:
        if session is None:
            raise StoppedError
        return session.requests
    except TplocalError as error:
        raise HttpError(503, str(error), error.code) from None


async def read_body(request: Request, schema: type[T]) -> T:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HttpError(413, f"The request is larger than {format_bytes(MAX_BODY_BYTES)}.")
        return msgspec.json.decode(body, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ClientDisconnect) as error:
        raise InputError(f"Invalid request: {error}.".replace("$.", "")) from None


def cancel_when_client_leaves(request: Request, generation: Generation) -> None:
    """The server also reports a disconnect once the response is complete, which ends the watcher."""

    async def watch() -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            generation.cancel()

    task = asyncio.create_task(watch())
    _watchers.add(task)
    task.add_done_callback(_watchers.discard)


def event(data: object) -> bytes:
    """One server-sent event."""
    return b"data: " + msgspec.json.encode(data) + b"\n\n"

"""ASGI middleware that gives each request its line in the session's log."""

from contextvars import ContextVar
from http import HTTPStatus
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tplocal.core.client.request_trace import RequestTrace, log_word
from tplocal.core.errors import InputError, TplocalError
from tplocal.core.launch.events import EventHandler

_POLLED = ("/health", "/metrics")
_MAX_PATH_CHARACTERS = 80
_trace: ContextVar[RequestTrace | None] = ContextVar("trace", default=None)


def current_trace() -> RequestTrace:
    """Of the request that this task serves. For one that is not logged, a trace that nobody reads."""
    return _trace.get() or RequestTrace("", "")


def note_error(error: Exception) -> None:
    """A refusal that has nothing but an HTTP status is named after that."""
    status = error.status_code if isinstance(error, HTTPException) else getattr(error, "status", None)
    if isinstance(error, HTTPException | TplocalError) and status and not getattr(error, "code", ""):
        error = InputError("", code=HTTPStatus(status).name.lower())
    current_trace().note_error(error)


class RequestLog:
    """Goes outside the guard, so that it sees what that refuses."""

    def __init__(self, app: ASGIApp, report: EventHandler) -> None:
        self._app = app
        self._report = report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            await self._app(scope, receive, send)
            return
        trace = RequestTrace(_route(scope), _client(scope))
        status = 500
        complete = False
        client_left = False

        async def watched_receive() -> Message:
            nonlocal client_left
            message = await receive()
            # The server also reports a disconnect once the response is complete.
            if message["type"] == "http.disconnect" and not complete:
                client_left = True
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                complete = True
            await send(message)

        token = _trace.set(trace)
        try:
            await self._app(scope, watched_receive, watched_send)
        except BaseException as error:
            trace.note_error(error)
            raise
        finally:
            _trace.reset(token)
            (trace.report or self._report)(trace.ended(status, client_left=client_left))


def _route(scope: Scope) -> str:
    """Without the query, which may hold a key."""
    path = quote(scope["path"][:_MAX_PATH_CHARACTERS], errors="replace")[:_MAX_PATH_CHARACTERS]
    return f"{log_word(scope['method'])} {path}"


def _client(scope: Scope) -> str:
    agent = next((value for name, value in scope["headers"] if name == b"user-agent"), b"")
    address = scope["client"][0] if scope.get("client") else ""  # it may come from X-Forwarded-For
    return f"{log_word(agent.decode('latin-1'))}@{log_word(address)}"

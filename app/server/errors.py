"""Failures as HTTP statuses, in the shape of the dialect that was spoken."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tplocal.app.server.request_log import note_error
from tplocal.core.errors import ContextOverflowError, InputError, TplocalError

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class HttpError(TplocalError):
    def __init__(self, status: int, message: str, code: str = "", overflow: ContextOverflowError | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.overflow = overflow


def unsupported(what: str, remedy: str = "") -> InputError:
    return InputError(f"{what} is not supported.", remedy, code="unsupported_parameter")


def http_error(error: Exception) -> HttpError:
    """Every failure passes here on its way to the client, so this is where the request's log line learns of it."""
    note_error(error)
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail)
    if isinstance(error, ContextOverflowError):
        return HttpError(400, str(error), error.code, error)
    if isinstance(error, TplocalError) and error.code == "non-finite-logits":  # the model goes on serving
        return HttpError(500, str(error), error.code)
    if isinstance(error, TplocalError):
        return HttpError(400 if isinstance(error, InputError) else 503, str(error), error.code)
    # Its text could hold a part of the prompt, so it goes to the caller and to no log.
    return HttpError(500, f"tplocal itself failed: {error!r}. Please report this.", "internal")


def openai_error(error: HttpError) -> dict[str, Any]:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    opening = ""
    if overflow := error.overflow:
        # Clients shorten the conversation only if they know the words. LiteLLM looks for those of OpenAI's chat
        # completions, and LangChain in a stream for those of its Responses API.
        opening = (
            f"This model's maximum context length is {overflow.context} tokens. "
            f"However, your messages resulted in {overflow.prompt_tokens} tokens. "
            "Your input exceeds the context window of this model. "
        )
    details = {"message": opening + error.message, "type": kind if error.status < 500 else "server_error"}
    return {"error": details | {"param": None, "code": error.code or None}}


def anthropic_error(error: HttpError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    opening = ""
    if overflow := error.overflow:  # Claude Code reads from the two numbers how much it must cut
        opening = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context} maximum. "
    return {"type": "error", "error": {"type": kind, "message": opening + error.message}}


def ollama_error(error: HttpError) -> dict[str, Any]:
    return {"error": error.message}


def error_response(path: str, error: HttpError) -> JSONResponse:
    note_error(error)  # the guard's refusals come straight here
    if path == "/" or path.startswith("/api/"):
        body = ollama_error(error)
    elif path.startswith("/v1/messages"):
        body = anthropic_error(error)
    else:
        body = openai_error(error)
    return JSONResponse(body, error.status, {"Retry-After": "1"} if error.status == 429 else None)

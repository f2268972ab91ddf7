"""Every route, and the OpenAPI document that describes them."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tplocal.app.server import model_routes
from tplocal.app.server.anthropic.body import MessagesBody
from tplocal.app.server.anthropic.messages import count_tokens, messages
from tplocal.app.server.bodies import Body, Json
from tplocal.app.server.errors import error_response, http_error
from tplocal.app.server.gateway import Gateway
from tplocal.app.server.http import json_response
from tplocal.app.server.metrics import metrics
from tplocal.app.server.ollama import chat as ollama_chat
from tplocal.app.server.ollama import models as ollama_models
from tplocal.app.server.ollama.body import GenerateBody, OllamaChatBody
from tplocal.app.server.ollama.embed import EmbedBody, LegacyEmbedBody, embed, legacy_embed
from tplocal.app.server.openai.chat import chat_completions
from tplocal.app.server.openai.chat_body import ChatBody
from tplocal.app.server.openai.completions import CompletionBody, completions
from tplocal.app.server.openai.embeddings import EmbeddingsBody, embeddings
from tplocal.app.server.openai.responses import responses
from tplocal.app.server.openai.responses_body import ResponsesBody

_Handler = Callable[[Request], Awaitable[Response]]

_GET: dict[str, _Handler] = {
    "/health": model_routes.health,
    "/metrics": metrics,
    "/v1/models": model_routes.list_models,
    "/tokenizer_info": model_routes.tokenizer_info,
    "/": ollama_models.root,
    "/api/version": ollama_models.version,
    "/api/tags": ollama_models.tags,
    "/api/ps": ollama_models.ps,
}
_POST: dict[str, tuple[_Handler, type[Body]]] = {
    "/v1/chat/completions": (chat_completions, ChatBody),
    "/v1/completions": (completions, CompletionBody),
    "/v1/embeddings": (embeddings, EmbeddingsBody),
    "/v1/responses": (responses, ResponsesBody),
    "/v1/messages": (messages, MessagesBody),
    "/v1/messages/count_tokens": (count_tokens, MessagesBody),
    "/tokenize": (model_routes.tokenize, model_routes.TokenizeBody),
    "/detokenize": (model_routes.detokenize, model_routes.DetokenizeBody),
    "/api/chat": (ollama_chat.chat, OllamaChatBody),
    "/api/generate": (ollama_chat.generate, GenerateBody),
    "/api/embed": (embed, EmbedBody),
    "/api/embeddings": (legacy_embed, LegacyEmbedBody),
    "/api/show": (ollama_models.show, ollama_models.ShowBody),
}


def build_api(gateway: Gateway) -> Starlette:
    undocumented = {"/v1/models/{name:path}": model_routes.retrieve_model, "/openapi.json": _openapi}
    routes = [Route(path, _catching(handler), methods=["GET"]) for path, handler in (_GET | undocumented).items()]
    routes += [Route(path, _catching(handler), methods=["POST"]) for path, (handler, _) in _POST.items()]
    routes += [
        Route(path, _catching(partial(ollama_models.refuse_change, remedy)), methods=["POST", "DELETE", "HEAD"])
        for path, remedy in ollama_models.LIBRARY_ROUTES.items()
    ]
    api = Starlette(routes=routes, exception_handlers={HTTPException: _refuse})
    api.state.gateway = gateway
    return api


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], http_error(error))


def _catching(handler: _Handler) -> _Handler:
    """Starlette would raise an unexpected error again, and uvicorn would log its text, which may quote the prompt."""

    async def answer(request: Request) -> Response:
        try:
            return await handler(request)
        except Exception as error:
            return await _refuse(request, error)

    return answer


async def _openapi(request: Request) -> Response:
    bodies = [body for _, body in _POST.values()]
    schemas, components = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    answers = {"responses": {"default": {"description": "The answer, or an error in the dialect's shape."}}}
    paths: Json = {path: {"get": answers} for path in _GET}
    for path, schema in zip(_POST, schemas, strict=True):
        content = {"application/json": {"schema": schema}}
        paths[path] = {"post": answers | {"requestBody": {"required": True, "content": content}}}
    info = {"title": "tplocal", "version": "1"}
    return json_response({"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": components}})

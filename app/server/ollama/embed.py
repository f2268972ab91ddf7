"""POST /api/embed, and /api/embeddings, which came before it."""

import time

from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server.bodies import Body
from tplocal.app.server.http import RequestContext, json_response
from tplocal.app.server.ollama.answers import answering_name, nanoseconds
from tplocal.app.server.ollama.keep_alive import KeepAlive, is_unload, keep_or_unload
from tplocal.app.server.openai.embeddings import as_numbers, finished_vectors, start_embeddings


class _TextsBody(Body, kw_only=True):
    embeds = True

    keep_alive: KeepAlive = None

    @property
    def texts(self) -> list[str]:
        """Without any, the request only loads the model, or unloads it."""
        raise NotImplementedError

    @property
    def needs_model(self) -> bool:
        return not is_unload(self.keep_alive, is_empty=not self.texts)


class EmbedBody(_TextsBody, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None

    @property
    def texts(self) -> list[str]:
        if not self.input:
            return []
        return [self.input] if isinstance(self.input, str) else self.input


class LegacyEmbedBody(_TextsBody, kw_only=True):
    prompt: str | None = None

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []


async def embed(request: Request) -> Response:
    arrived_at = time.perf_counter()
    async with RequestContext(request, EmbedBody) as context:
        load_seconds = time.perf_counter() - arrived_at
        body = context.body
        work = None
        if body.texts:
            truncate = body.truncate is not False
            dimensions = body.dimensions or None
            work = await start_embeddings(context, body.texts, truncate=truncate, dimensions=dimensions, normalize=True)
        await keep_or_unload(context.session, body.keep_alive, is_empty=work is None)
    vectors = await finished_vectors(work) if work else []

    def respond() -> Response:
        return json_response(
            {
                "model": answering_name(context.session, body.model),
                "embeddings": list(map(as_numbers, vectors)),
                "total_duration": nanoseconds(time.perf_counter() - arrived_at),
                "load_duration": nanoseconds(load_seconds),
                "prompt_eval_count": work.prompt_tokens if work else 0,
            }
        )

    return await context.run_in_thread(respond)


async def legacy_embed(request: Request) -> Response:
    """Its one vector is the model's own, which may not have unit length."""
    async with RequestContext(request, LegacyEmbedBody) as context:
        body = context.body
        work = await start_embeddings(context, body.texts, truncate=True) if body.texts else None
        await keep_or_unload(context.session, body.keep_alive, is_empty=work is None)
    if work is None:
        return json_response({"embedding": []})
    [vector] = await finished_vectors(work)
    return json_response({"embedding": as_numbers(vector)})

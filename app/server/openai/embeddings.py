"""POST /v1/embeddings"""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw
from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server.bodies import Body
from tplocal.app.server.errors import HttpError
from tplocal.app.server.http import RequestContext, encoded, json_response
from tplocal.core.client.embeddings import embedding_request
from tplocal.core.client.generation import Embeddings
from tplocal.core.errors import InputError

# As a float32, and again as JSON.
_NUMBER_BYTES = 26


class EmbeddingsBody(Body, kw_only=True):
    embeds: ClassVar[bool] = True

    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's; -1 stands for the context
    prompt_name: str | None = None

    def inputs(self) -> list[str | list[int]]:
        if isinstance(self.input, str):
            return [self.input]
        kinds = set(map(type, self.input))
        if len(kinds) > 1:
            raise InputError("The field input mixes texts, token ids and lists of them.", "Send one kind at a time.")
        inputs: list[Any] = [self.input] if kinds == {int} else self.input
        return inputs


async def start_embeddings(
    context: RequestContext[Any],
    inputs: Sequence[str | list[int]],
    *,
    truncate: bool,
    max_tokens: int | None = None,
    dimensions: int | None = None,
    normalize: bool = False,
    prompt_name: str | None = None,
) -> Embeddings:
    """Call it inside the context, and `finished_vectors` after leaving that. The options are `embedding_request`'s."""
    request = await context.run_in_thread(
        lambda: embedding_request(
            context.client,
            inputs,
            truncate=truncate,
            max_tokens=max_tokens,
            dimensions=dimensions,
            normalize=normalize,
            prompt_name=prompt_name,
        )
    )
    context.hold(sum(map(len, request.inputs)) + len(inputs) * request.dimensions * _NUMBER_BYTES)
    work = context.client.embed(request)
    context.generations.append(work)
    return work


async def finished_vectors(work: Embeddings) -> list[bytes]:
    """In the order of the inputs, as float32."""
    async for _ in work:
        pass
    if work.finish_reason == "cancelled":
        raise HttpError(408, "The client left before its vectors were ready.")
    return work.vectors


def as_numbers(vector: bytes) -> Raw:
    """A JSON array. Many take a while, so call this on a thread."""
    return encoded(array("f", vector).tolist())


async def embeddings(request: Request) -> Response:
    async with RequestContext(request, EmbeddingsBody) as context:
        body = context.body
        work = await start_embeddings(
            context,
            await context.run_in_thread(body.inputs),
            truncate=bool(body.truncate or body.truncate_prompt_tokens),
            max_tokens=None if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens,
            dimensions=body.dimensions,
            prompt_name=body.prompt_name,
        )
    vectors = await finished_vectors(work)

    def respond() -> Response:
        # msgspec writes bytes as base64.
        shown = vectors if body.encoding_format == "base64" else map(as_numbers, vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(shown)]
        usage = {"prompt_tokens": work.prompt_tokens, "total_tokens": work.prompt_tokens}
        return json_response({"object": "list", "data": data, "model": context.model_name, "usage": usage})

    return await context.run_in_thread(respond)

"""What OpenAI's endpoints share: options, the envelope, usage, the end of a stream, and log-probabilities."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Raw, Struct
from starlette.responses import Response

from tplocal.app.server.bodies import Json
from tplocal.app.server.errors import http_error, openai_error
from tplocal.app.server.http import RequestContext, encoded, event, event_stream, json_response, new_id
from tplocal.app.server.options import GenerationBody
from tplocal.core.errors import TplocalError
from tplocal.core.protocol.reports import SampledToken
from tplocal.core.text.codec import Codec

T = TypeVar("T")
TopCount = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody, kw_only=True):
    n: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None

    def sampling(self) -> Json:
        stop = [each for each in self.stop if each] if isinstance(self.stop, list) else self.stop
        # Clients of llama.cpp and LM Studio write -1 for no limit.
        return super().sampling() | {"stop": stop, "max_tokens": None if self.max_tokens == -1 else self.max_tokens}


class Envelope:
    def __init__(self, context: RequestContext[Any], prefix: str, kind: str) -> None:
        self._context = context
        self._body = context.body
        self._fields = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": context.model_name}

    def choice(self, index: int, content: Json, logprobs: Json | None, finish: str | None) -> Json:
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}
        if finish and self._body.return_token_ids:
            choice["token_ids"] = self._context.generations[index].tokens
        return choice

    def _usage(self) -> Json:
        generations = self._context.generations
        prompts = generations[:: self._body.n or 1]  # a prompt counts once, however many answers it has
        prompt = sum(each.prompt_tokens for each in prompts)
        completion = 0 if self._body.max_tokens == 0 else sum(len(each.tokens) for each in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    def whole(self, choices: Sequence[Json]) -> Response:
        return json_response(self._fields | {"choices": choices, "usage": self._usage()})

    def streamed(self, choices: AsyncIterator[Json]) -> Response:
        async def events() -> AsyncIterator[bytes]:
            try:
                async for choice in choices:
                    yield event(self._fields | {"choices": [choice]})
            except TplocalError as error:
                yield event(openai_error(http_error(error)))
                return
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield event(self._fields | {"choices": [], "usage": self._usage()})
            yield b"data: [DONE]\n\n"

        return event_stream(events())


async def interleave(sources: Sequence[AsyncIterable[T]]) -> AsyncIterator[tuple[int, T | None]]:
    """Each source's items as they come, with its index, and then None for its end."""
    if len(sources) == 1:  # the usual case, without a task for every token
        async for item in sources[0]:
            yield 0, item
        yield 0, None
        return

    async def next_item(index: int, iterator: AsyncIterator[T]) -> tuple[int, T | None]:
        return index, await anext(iterator, None)

    iterators = [aiter(source) for source in sources]
    pending = {asyncio.create_task(next_item(*pair)) for pair in enumerate(iterators)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index, result = task.result()
                pending.remove(task)
                yield index, result
                if result is not None:
                    pending.add(asyncio.create_task(next_item(index, iterators[index])))
    finally:
        for task in pending:
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # or asyncio logs it


def token_text(data: bytes) -> str:
    """A token may be part of a character. OpenAI spells such a one out, which also keeps two of them apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_logprobs(codec: Codec, choices: Sequence[SampledToken]) -> list[Raw]:
    """Each token's is encoded at once, since its objects take five times the memory of its JSON."""
    token_bytes = codec.vocabulary().token_bytes

    def entry(token: int, logprob: float | None) -> Json:
        data = token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return [
        encoded(entry(choice.token, choice.logprob) | {"top_logprobs": [entry(*pair) for pair in choice.likeliest]})
        for choice in choices
        if choice.token not in codec.stop_tokens
    ]

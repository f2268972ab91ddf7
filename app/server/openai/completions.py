"""POST /v1/completions"""

from collections.abc import AsyncIterator
from functools import partial
from itertools import accumulate

from msgspec import Raw
from starlette.requests import Request
from starlette.responses import Response

from tplocal.app.server import limits
from tplocal.app.server.bodies import Json
from tplocal.app.server.http import RequestContext, encoded
from tplocal.app.server.openai.choices import ChoicesBody, Envelope, TopCount, interleave, token_text
from tplocal.app.server.options import Format, GenerationBody
from tplocal.core.client.generation import Generation
from tplocal.core.errors import InputError
from tplocal.core.protocol.reports import SampledToken
from tplocal.core.text.chat_request import ChatRequest
from tplocal.core.text.codec import Codec


class CompletionBody(ChoicesBody, kw_only=True):
    refused = GenerationBody.refused | {"suffix": ("",), "best_of": (1,)}

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: TopCount | None = None
    echo: bool | None = None
    add_special_tokens: bool = True
    response_format: Format | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        whole = [each for each in self.prompt if not isinstance(each, int)]
        if whole and len(whole) < len(self.prompt):
            raise InputError("The field prompt mixes token ids with whole prompts.")
        return whole or [[each for each in self.prompt if isinstance(each, int)]]

    def sampling(self) -> Json:
        options = super().sampling() | {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        # Scoring a prompt takes the step that also samples a token, which is then left out.
        return options | {"max_tokens": 1} if self.echo and self.max_tokens == 0 else options


class _Completion:
    def __init__(self, body: CompletionBody, codec: Codec, prompt: list[int], text: str, answer: Generation) -> None:
        self._body = body
        self._codec = codec
        self._prompt = prompt
        self._generation = answer
        self._echoed = text if body.echo else ""
        self._begun = False
        self._reported = 0
        self._offset = 0 if body.echo else len(text)

    @property
    def must_echo(self) -> bool:
        return bool(self._body.echo) and not self._begun

    def next_chunk(self, text: str, *, last: bool) -> tuple[Json, Json | None, str | None]:
        """The content, the log-probabilities and the finish reason of the next piece."""
        generation = self._generation
        echo_only = self._body.max_tokens == 0
        choices = [] if echo_only else generation.choices[self._reported :]
        self._reported += len(choices)
        if self.must_echo:
            choices = [SampledToken(self._prompt[0]), *generation.prompt_scores, *choices]
        content = {"text": ("" if self._begun else self._echoed) + ("" if echo_only else text)}
        self._begun = True
        finish = "length" if echo_only or generation.finish_reason == "length" else "stop"
        return content, None if self._body.logprobs is None else self._logprobs(choices), finish if last else None

    def _logprobs(self, choices: list[SampledToken]) -> Json:
        token_bytes = self._codec.vocabulary().token_bytes

        def top_logprobs(choice: SampledToken) -> Raw | None:
            if choice.logprob is None:  # nothing predicts the first token
                return None
            pairs = [*choice.likeliest, (choice.token, choice.logprob)]
            return encoded({token_text(token_bytes(token)): logprob for token, logprob in pairs})

        pieces = [token_bytes(choice.token) for choice in choices]
        # A character counts at its first byte.
        lengths = [sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces]
        if choices and choices[0].logprob is None and not self._echoed.encode().startswith(pieces[0]):
            lengths[0] = 0  # a BOS that the tokenizer added
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": list(map(token_text, pieces)),
            "token_logprobs": [choice.logprob for choice in choices],
            "top_logprobs": list(map(top_logprobs, choices)),
            "text_offset": offsets,
        }


def _tokenize(context: RequestContext[CompletionBody], prompts: list[str | list[int]]) -> list[list[int]]:
    """Each prompt is checked before the next is read."""
    body = context.body
    client = context.client
    tokenized = []
    total = 0
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = client.codec.encode(prompt, add_special_tokens=body.add_special_tokens)
        client.check_prompt(prompt)
        tokenized.append(prompt)
        total += len(prompt) * (body.n or 1)
        client.check_total_prompt_tokens(total)
    return tokenized


def _submit(
    context: RequestContext[CompletionBody], prompts: list[str | list[int]], tokenized: list[list[int]], sampling: Json
) -> list[_Completion]:
    body = context.body
    codec = context.client.codec
    completions = []
    shape = ChatRequest([{"role": "user", "content": ""}], **body.constraint(body.response_format))
    if body.logprobs is not None:
        codec.vocabulary()  # built here, and not on the event loop
    for prompt, tokens in zip(prompts, tokenized, strict=True):
        grammar = codec.grammar_matcher(shape, tokens)
        generations = context.client.submit_n(tokens, sampling, body.n or 1, continues=True, grammar=grammar)
        context.generations += generations
        text = prompt if isinstance(prompt, str) else codec.decode(tokens, special=True)
        completions += [_Completion(body, codec, tokens, text, generation) for generation in generations]
    return completions


async def completions(request: Request) -> Response:
    async with RequestContext(request, CompletionBody) as context:
        body = context.body
        n = body.n or 1
        prompts = await context.run_in_thread(body.prompts)
        context.reserve(len(prompts) * n)
        tokenized = await context.run_in_thread(lambda: _tokenize(context, prompts))
        scored_tokens = n * sum(map(len, tokenized)) if body.echo else 0
        room = context.client.plan.parallel.context - min(map(len, tokenized))
        sampling = limits.within_logprobs_limit(body.sampling(), len(prompts) * n, room, scored_tokens)
        if body.logprobs is not None:
            # A prompt's scores come all at once, and so can pile up far faster than an answer's.
            context.hold(scored_tokens * (body.logprobs + 1) * limits.LOGPROB_BYTES)
        answers = await context.run_in_thread(lambda: _submit(context, prompts, tokenized, sampling))
    envelope = Envelope(context, "cmpl-", "text_completion")

    async def chunks() -> AsyncIterator[Json]:
        async for index, text in interleave(context.generations):
            next_chunk = partial(answers[index].next_chunk, text or "", last=text is None)
            # Spelling out a whole prompt's scores would hold up the event loop.
            chunk = await context.run_in_thread(next_chunk) if answers[index].must_echo else next_chunk()
            yield envelope.choice(index, *chunk)

    if body.stream:
        return envelope.streamed(chunks())
    texts = ["".join([piece async for piece in generation]) for generation in context.generations]
    return await context.run_in_thread(
        lambda: envelope.whole(
            [envelope.choice(index, *answers[index].next_chunk(text, last=True)) for index, text in enumerate(texts)]
        )
    )

"""OpenAI's request bodies. Unknown fields are ignored; those that would change the answer are refused."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from tplocal.core.errors import InputError

_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "max_tokens", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Struct, kw_only=True):
    # A field that is not honoured, with the values at which it asks for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "n": (1,),
        "logprobs": (False,),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
    }

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    n: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    response_format: Any = None

    def sampling(self) -> dict[str, Any]:
        for name, harmless in self.unsupported.items():
            if getattr(self, name) not in (None, *harmless):
                raise InputError(f"The field {name} is not supported.", code="unsupported_parameter")
        return {name: getattr(self, name) for name in _SAMPLING}


class CompletionBody(Body, kw_only=True):
    unsupported = Body.unsupported | {"echo": (False,), "suffix": ("",), "best_of": (1,)}

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    echo: Any = None
    suffix: Any = None
    best_of: Any = None

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        tokens = [token for token in self.prompt if isinstance(token, int)]
        if len(tokens) < len(self.prompt):
            raise InputError("The field prompt takes one text or one list of token ids.", code="unsupported_parameter")
        return tokens


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: Any = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls:
            raise InputError("The field tool_calls is not supported.", code="unsupported_parameter")
        content = self.content or ""
        if isinstance(content, list):
            if other := next((part.type for part in content if part.type != "text"), None):
                raise InputError(f"Content of the type {other!r} is not supported.", "Send text only.")
            content = "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatBody(Body, kw_only=True):
    unsupported = Body.unsupported | {"tools": ([],), "functions": ([],)}

    messages: list[_Message]
    max_completion_tokens: int | None = None
    tools: Any = None
    functions: Any = None

    def sampling(self) -> dict[str, Any]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().sampling() | limit

"""The options that every dialect takes, as its own or as an extension of vLLM, llama.cpp or OpenRouter."""

import re
from typing import Annotated, Any, Literal, TypedDict, TypeVar

from msgspec import Meta, Struct

from tplocal.app.server.bodies import Body, Json, convert, decode_json
from tplocal.app.server.errors import unsupported
from tplocal.core.errors import InputError

T = TypeVar("T")

_Budget = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 sets no limit
_Choices = Annotated[list[str], Meta(min_length=1)]
_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop_token_ids",
    "min_tokens",
)


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


class _Schema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    schema: Json | None = None  # where the Responses API and llama.cpp have it
    strict: bool | None = None

    @property
    def is_strict(self) -> bool:
        return (self.json_schema or self).strict is not False

    def schema_to_enforce(self) -> Json | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InputError("A format of the type json_schema needs a schema.")
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else schema


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    structural_tag: Any = None


class Constraint(TypedDict):
    """Fields of a `ChatRequest`, with at most one of a schema, a regex and a grammar."""

    json_schema: Json | None
    strict_schema: bool
    regex: str | None
    grammar: str | None


class Reasoning(Struct):
    """`reasoning` as OpenAI and OpenRouter have it, or `thinking` as Anthropic and DeepSeek do."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: _Budget | None = None
    budget_tokens: _Budget | None = None


class GenerationBody(Body, kw_only=True):
    """An option that is not given is None, so that the launch's or the model's default applies."""

    refused = Body.refused | {
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"), ()),
        "bad_words": ([],),
        "use_beam_search": (0,),
    }

    stream: bool | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None

    structured_outputs: _StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    json_schema: Json | None = None
    grammar: str | None = None

    reasoning: Reasoning | bool | str | None = None
    thinking: Reasoning | bool | str | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking_budget: _Budget | None = None
    thinking_token_budget: _Budget | None = None
    thinking_budget_tokens: _Budget | None = None
    chat_template_kwargs: Json | None = None

    def sampling(self) -> Json:
        options = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        return options | {"repetition_penalty": first_given(self.repetition_penalty, self.repeat_penalty)}

    def constraint(self, own_format: Format | None) -> Constraint:
        """`own_format` is the dialect's own field for a schema."""
        outputs = self.structured_outputs or _StructuredOutputs()
        if outputs.structural_tag is not None:
            raise unsupported("A structural_tag", "Use a strict tool or a grammar.")
        schema = first_given(outputs.json, self.guided_json, self.json_schema)
        if isinstance(schema, str):
            schema = convert(decode_json(schema.encode()), Json, "schema")
        own_schema = own_format.schema_to_enforce() if own_format else None
        schema = first_given(schema, own_schema, {"type": "object"} if outputs.json_object else None)
        regex = first_given(outputs.regex, self.guided_regex)
        choices = outputs.choice or self.guided_choice
        grammar = outputs.grammar or self.guided_grammar or self.grammar or None
        if sum(each is not None for each in (schema, regex, choices, grammar)) > 1:
            raise InputError("An answer can follow only one of a schema, a regex, a list of choices and a grammar.")
        if choices:
            regex = "|".join(map(re.escape, choices))
        strict = own_format is None or own_format.is_strict
        return Constraint(json_schema=schema, strict_schema=strict, regex=regex, grammar=grammar)

    def _reasoning_fields(self) -> list[Reasoning]:
        given = (self.reasoning, self.thinking, self.enable_thinking)
        switches = [Reasoning(enabled=each) for each in given if isinstance(each, bool)]
        return [each for each in given if isinstance(each, Reasoning)] + switches

    def wants_reasoning(self) -> bool | None:
        fields = self._reasoning_fields()
        return first_given(*(each.type != "disabled" if each.type else each.enabled for each in fields))

    def effort(self, own_effort: str | None = None) -> str | None:
        if self.wants_reasoning() is False:
            return "none"
        efforts = [each.effort for each in self._reasoning_fields()]
        return first_given(own_effort, self.reasoning_effort, *efforts) or None

    def budget(self) -> int | None:
        budgets = [self.thinking_budget, self.thinking_token_budget, self.thinking_budget_tokens]
        budgets += [first_given(each.budget_tokens, each.max_tokens) for each in self._reasoning_fields()]
        budget = first_given(*budgets)
        return None if budget == -1 else budget

    def template_variables(self) -> Json:
        wanted = self.wants_reasoning()
        switch = {} if wanted is None else {"enable_thinking": wanted}
        return switch | (self.chat_template_kwargs or {})

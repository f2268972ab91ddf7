"""How one request chooses its tokens and when it stops."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tplocal.core.errors import InputError

_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
_LARGEST_COUNT = 2**31 - 1
_Token = Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class SamplingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The bounds keep every value finite in float32, so no request can poison a batch."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=_LARGEST_COUNT)] = 0  # 0 and -1 both keep every token
    top_p: _Probability = 1.0
    min_p: _Probability = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=_LARGEST_COUNT)] | None = None
    stop: Annotated[tuple[_StopString, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[_Token, ...], Meta(max_length=256)] = ()
    min_tokens: Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)] = 0  # nothing stops the answer before it has so many
    ignore_eos: bool = False
    logit_bias: Annotated[dict[_Token, _Bias], Meta(max_length=4096)] | None = None
    # How many of the likeliest tokens to report beside each generated token, and beside each token of the prompt.
    logprobs: Annotated[int, Meta(ge=0, le=4096)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


def parse_sampling(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    """The request's options laid over the model's own defaults. None keeps the default."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]] if given["stop"] else []
    try:
        return msgspec.convert({**defaults, **given}, SamplingParams, str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"Invalid sampling option: {error}.".replace("$.", "")) from None


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling options that a checkpoint recommends, less any that are out of range."""
    defaults: dict[str, Any] = {}
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        if (value := generation_config.get(name)) is None:
            continue
        try:
            parse_sampling({name: value}, {})
        except InputError:
            continue
        defaults[name] = value
    # transformers decodes greedily unless told otherwise. A stated temperature counts as being told.
    if not generation_config.get("do_sample", "temperature" in defaults):
        defaults["temperature"] = 0.0
    return defaults

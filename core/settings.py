"""The launch options, each declared once, as a field of `Settings` with its `OptionSpec`.

The command line (flags, help, completion, vLLM's synonyms), profile keys, Python keywords and the terminal app's form
are all derived from `OPTIONS`, so a new option is one new field here.
"""

import difflib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_type_hints

from msgspec import Struct
from msgspec.structs import asdict, replace

from tplocal.core import option_spec as values
from tplocal.core.errors import Fix, InputError
from tplocal.core.option_spec import Choice, FormField, Number, OptionSpec, VllmFlag, WholeNumber
from tplocal.core.option_spec import flag_of as flag_of

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
MAX_RANKS = 64
MAX_BATCH = 256

_EFFORTS = Choice(
    "auto", "none", "minimal", "low", "medium", "high", "xhigh", "max", synonyms={"off": "none"}, unset="auto"
)
_DTYPE_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _vllm_max_num_seqs(value: str) -> str:
    return str(MAX_BATCH) if value.isdecimal() and int(value) > MAX_BATCH else value


def _vllm_kv_cache_dtype(value: str) -> str:
    return "fp8" if value == "fp8_e4m3" else value


def _request_default(parse: Callable[[object], object], metavar: str, label: str, meaning: str) -> OptionSpec:
    """A sampling option's bounds are those of `SamplingParams`."""
    form = FormField("requests", label, meaning, "the model's")
    return OptionSpec(parse, metavar, f"{meaning} For requests that give none.", form, auto=True, request_default=True)


class Settings(Struct, frozen=True, kw_only=True):
    """What the user asks for, in the order of `--help`. None leaves the choice to the planner."""

    # In the terminal app, these two have panels of their own in place of form fields.
    model: Annotated[
        str, OptionSpec(values.parse_text, "MODEL", "A hub id or a folder.", completion="models", path=True)
    ] = ""
    gpus: Annotated[
        Literal["all", "cpu"] | tuple[str, ...],
        OptionSpec(
            values.parse_gpus,
            "LIST",
            "all (the default), cpu, or indices or UUIDs such as 0,2.",
            mistaken_for=("devices",),
            completion="devices",
            auto=True,
        ),
    ] = "all"
    revision: Annotated[
        str | None,
        OptionSpec(
            values.parse_text,
            "REV",
            "A branch, tag or commit of the model on the hub.",
            FormField("advanced", "Revision", "A branch, tag or commit of the model on the hub.", "main"),
            auto=True,
        ),
    ] = None
    tp: Annotated[
        int | None,
        OptionSpec(
            WholeNumber(1, MAX_RANKS),
            "N",
            "The number of ranks, or auto (the default).",
            FormField("everyday", "Ranks", "How many cards share the model (TP). Auto takes the fastest number."),
            VllmFlag("tensor_parallel_size", short_flags=("-tp",)),
            auto=True,
        ),
    ] = None
    split: Annotated[
        tuple[float, ...] | None,
        OptionSpec(
            values.parse_shares,
            "LIST",
            "Each card's share of the model, such as 2,1,1.",
            FormField("limits", "Split", "Each card's share, such as 2,1,1. Auto follows their speed."),
            auto=True,
        ),
    ] = None
    context: Annotated[
        int | Literal["max"] | None,
        OptionSpec(
            values.parse_context,
            "TOKENS",
            "The longest sequence, such as 8192 or 32k, or max for the longest that fits.",
            FormField("everyday", "Context", "The longest conversation in tokens, such as 8192, 32k or max."),
            VllmFlag("max_model_len", translate=values.vllm_tokens),
            mistaken_for=("context_length", "ctx"),
            unit=values.tokens_with_unit,
            auto=True,
        ),
    ] = None
    cache: Annotated[
        int | None,
        OptionSpec(
            values.parse_sequence_tokens,
            "TOKENS",
            "The size of the KV cache, for all sequences together.",
            FormField("memory", "Cache", "Tokens of memory for all conversations together."),
            unit=values.tokens_with_unit,
            auto=True,
        ),
    ] = None
    max_batch: Annotated[
        int,
        OptionSpec(
            WholeNumber(1, MAX_BATCH),
            "N",
            "The most sequences that run at once ({default}).",
            FormField("limits", "Batch", "The most requests that are answered at once."),
            VllmFlag(
                "max_num_seqs",
                translate=_vllm_max_num_seqs,
                note=f"At most {MAX_BATCH} sequences run at once, not {{given}}. The others wait their turn.",
            ),
        ),
    ] = 32
    gpu_memory_utilization: Annotated[
        float | None,
        OptionSpec(
            values.parse_memory_fraction,
            "SHARE",
            "The most that is taken of each card's memory, such as 0.9.",
            FormField("limits", "VRAM cap", "The most that is taken of each card, such as 0.8.", "none"),
            auto=True,
        ),
    ] = None
    dtype: Annotated[
        Dtype | None,
        OptionSpec(
            Choice("auto", *DTYPE_BYTES, synonyms=_DTYPE_SYNONYMS),
            "NAME",
            "auto (the default), bfloat16, float16 or float32.",
            FormField("everyday", "Dtype", "The number format to compute in."),
            auto=True,
        ),
    ] = None
    quantize: Annotated[
        Literal["fp8", "int4"] | None,
        OptionSpec(
            Choice("fp8", "int4", "none"),
            "NAME",
            "fp8 or int4: shrink a 16-bit model while loading it, at some cost in quality.",
            FormField("memory", "Quantise", "Shrinks a 16-bit model as it loads. int4 costs more quality.", "no"),
            auto=True,
        ),
    ] = None
    kv_cache: Annotated[
        Literal["fp8"] | None,
        OptionSpec(
            Choice("fp8", "none"),
            "NAME",
            "fp8 halves the memory of the context, at a small cost in quality.",
            FormField("memory", "KV cache", "fp8 doubles the context that fits, for a little quality.", "as dtype"),
            VllmFlag("kv_cache_dtype", translate=_vllm_kv_cache_dtype),
            auto=True,
        ),
    ] = None
    speculate: Annotated[
        Literal["on", "off"],
        OptionSpec(
            Choice("on", "off", synonyms=values.ON_OFF),
            "on|off",
            "Verify several guessed tokens in one step, where that pays ({default}).",
            FormField("speculation", "Speculate", "Checks several guessed tokens at once: same text, sooner."),
            auto=True,
        ),
    ] = "on"
    draft: Annotated[
        str | None,
        OptionSpec(
            values.parse_text_or_none,
            "MODEL",
            "A small model with the same tokenizer, to make the guesses.",
            FormField("speculation", "Draft", "A small model of the same family, to make better guesses.", "none"),
            mistaken_for=("draft_model",),
            completion="models",
            auto=True,
            path=True,
        ),
    ] = None
    chat_template: Annotated[
        str | None,
        OptionSpec(
            values.parse_template,
            "FILE",
            "A Jinja chat template, in place of the model's own.",
            FormField("advanced", "Template", "A Jinja file with another chat template.", "the model's"),
            path=True,
        ),
    ] = None
    temperature: Annotated[
        float | None, _request_default(Number(0, 100), "X", "Temp", "0 is greedy, and more is more varied.")
    ] = None
    top_p: Annotated[
        float | None, _request_default(Number(0, 1), "P", "Top p", "Keeps the likeliest tokens that add up to this.")
    ] = None
    top_k: Annotated[
        int | None, _request_default(WholeNumber(-1, 2**31 - 1), "N", "Top k", "Keeps so many tokens; 0 keeps all.")
    ] = None
    min_p: Annotated[
        float | None, _request_default(Number(0, 1), "P", "Min p", "Drops tokens below this share of the likeliest.")
    ] = None
    presence_penalty: Annotated[
        float | None, _request_default(Number(-2, 2), "X", "Presence", "A penalty on tokens already in the answer.")
    ] = None
    repetition_penalty: Annotated[
        float | None, _request_default(Number(0.01, 100), "X", "Repeats", "A penalty on repeats; 1 is none.")
    ] = None
    reasoning_effort: Annotated[
        str | None, _request_default(_EFFORTS, "LEVEL", "Effort", "How much the model reasons, from none to max.")
    ] = None
    share_gpu: Annotated[
        bool,
        OptionSpec(
            values.parse_bool,
            None,
            "Allow several ranks on one card, for testing.",
            FormField("testing", "Share GPU", "Several ranks on one card. For testing only: it is slow."),
        ),
    ] = False
    enforce_eager: Annotated[
        bool,
        OptionSpec(
            values.parse_bool,
            None,
            "Run without CUDA graphs, which is slower.",
            FormField("testing", "No graphs", "Runs without CUDA graphs. Slower, but it can get round a hang."),
        ),
    ] = False
    stall_timeout: Annotated[
        float | None,
        OptionSpec(
            values.parse_positive,
            "SECONDS",
            "How long ranks may go without progress.",
            FormField("advanced", "Patience", "Seconds that a rank may go without progress."),
            auto=True,
        ),
    ] = None
    restart: Annotated[
        int,
        OptionSpec(
            WholeNumber(0, 1000),
            "N",
            "How often ranks that crash while serving are started again ({default}).",
            FormField("advanced", "Restarts", "How often ranks that crash while serving are started again."),
        ),
    ] = 0
    idle_timeout: Annotated[
        int | None,
        OptionSpec(
            values.parse_seconds_or_off,
            "TIME",
            "Give the memory back after so long unused, such as 15m. A request relaunches.",
            FormField("limits", "Sleep", "Frees the memory after so long unused, such as 15m.", "never"),
            unit=values.seconds_with_unit,
            auto=True,
        ),
    ] = None
    # No form field: torchrun starts such a launch, never the terminal app.
    interface: Annotated[
        str | None,
        OptionSpec(
            values.parse_text,
            "NAME",
            "Join the hosts that torchrun starts, over this network interface.",
            completion="interfaces",
            auto=True,
        ),
    ] = None
    served_model_name: Annotated[
        str | tuple[str, ...] | None,
        OptionSpec(
            values.parse_names,
            "NAME...",
            "The model's names in the API.",
            FormField("naming", "API name", 'What other programs call the model. Several: ["a", "b"]', "the model's"),
            auto=True,
            several=True,
        ),
    ] = None
    host: Annotated[
        str,
        OptionSpec(
            values.parse_text,
            "ADDRESS",
            "Where the API listens ({default}).",
            FormField("api", "API host", "Any address but this machine's loopback needs a key."),
            api_server=True,
        ),
    ] = "127.0.0.1"
    port: Annotated[
        int,
        OptionSpec(
            WholeNumber(0, 65535),
            "N",
            "The API's port ({default}); 0 takes any free one.",
            FormField("api", "API port", "0 takes any free port."),
            api_server=True,
        ),
    ] = 8000
    api_key: Annotated[
        str | None,
        OptionSpec(
            values.parse_text,
            "KEY",
            "The key that clients must send. Also read from TPLOCAL_API_KEY.",
            FormField("api", "API key", "The key that other programs must send.", "none"),
            environment="TPLOCAL_API_KEY",
            secret=True,
            api_server=True,
        ),
    ] = None
    no_api_key: Annotated[
        bool,
        OptionSpec(
            values.parse_bool,
            None,
            "Serve beyond loopback without a key.",
            FormField("api", "Keyless", "Serve beyond loopback without a key."),
            api_server=True,
        ),
    ] = False
    cors_origins: Annotated[
        tuple[str, ...],
        OptionSpec(
            values.parse_origins,
            "LIST",
            "Web pages that may call the API, such as http://localhost:3000.",
            FormField("api", "Web pages", "Origins that may call the API, such as http://localhost:3000.", "none"),
            api_server=True,
        ),
    ] = ()
    max_queue: Annotated[
        int,
        OptionSpec(
            WholeNumber(0, 4096),
            "N",
            "How many requests may wait ({default}). More get 429.",
            FormField("api", "Queue", "How many API requests may wait for their turn."),
            api_server=True,
        ),
    ] = 128

    @property
    def context_tokens(self) -> int | None:
        """The context, if it was given as a number."""
        return None if self.context == "max" else self.context

    @property
    def used_draft(self) -> str | None:
        return self.draft if self.speculate == "on" else None

    @property
    def served_names(self) -> tuple[str, ...]:
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def served_name(self) -> str:
        """The one in answers and metrics."""
        return self.served_names[0]

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Those that were given, under the names of `SamplingParams`."""
        names = (name for name, option in OPTIONS.items() if option.request_default and name != "reasoning_effort")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def _declared_options() -> dict[str, OptionSpec]:
    annotations = get_type_hints(Settings, include_extras=True)
    options = {}
    for name, default in asdict(Settings()).items():
        [spec] = annotations[name].__metadata__
        options[name] = replace(spec, name=name, default=default, help=spec.help.format(default=default))
    return options


OPTIONS = _declared_options()


def parse_settings(options: Mapping[str, object]) -> Settings:
    """Settings from values as typed. An option that is None or `auto` keeps its default."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in OPTIONS:
            close = difflib.get_close_matches(name, OPTIONS, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(OPTIONS)}."
            raise InputError(f"There is no option named {name!r}.", remedy)
        if (parsed := OPTIONS[name].read_flag(value)) is not None:
            fields[name] = parsed
    settings = Settings(**fields)
    if settings.tp and settings.split and settings.tp != len(settings.split):
        raise InputError(f"--split is for {len(settings.split)} ranks, but --tp is {settings.tp}.")
    if settings.cache and settings.context_tokens and settings.cache < settings.context_tokens:
        raise InputError(f"--cache must hold at least one context of {settings.context:,} tokens.")
    return settings


def environment_options() -> dict[str, str]:
    """The options that environment variables set. An empty variable counts as unset."""
    variables = {name: option.environment for name, option in OPTIONS.items() if option.environment}
    return {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}


def as_typed(settings: Settings) -> dict[str, str]:
    """The options that differ from their defaults, as text that `parse_settings` takes back."""
    fields = asdict(settings)
    return {name: option.as_text(fields[name]) for name, option in OPTIONS.items() if fields[name] != option.default}


def with_fix(settings: Settings, fix: Fix) -> Settings:
    options = as_typed(settings)
    if "tp" in dict(fix):  # the shares were for another number of ranks
        options.pop("split", None)
    return parse_settings(options | dict(fix))


def as_flags(fix: Fix) -> str:
    return " ".join(f"{flag_of(name)} {value}" for name, value in fix)

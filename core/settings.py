"""What the user asks for. The command line, profiles, the TUI and Python all parse options here."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from tplocal.core.errors import Fix, InputError
from tplocal.core.units import parse_seconds, parse_tokens

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
MAX_RANKS = 64
MAX_BATCH = 256


class Settings(Struct, frozen=True, kw_only=True):
    """None leaves the choice to the planner."""

    model: str = ""
    gpus: Literal["all", "cpu"] | tuple[str, ...] = "all"
    tp: int | None = None
    split: tuple[float, ...] | None = None
    context: int | None = None
    cache: int | None = None
    max_batch: int = 32
    gpu_memory_utilization: float | None = None
    dtype: Dtype | None = None
    quantize: Literal["fp8", "int4"] | None = None
    kv_cache: Literal["fp8"] | None = None
    speculate: Literal["on", "off"] = "on"
    draft: str | None = None
    chat_template: str | None = None
    share_gpu: bool = False
    stall_timeout: float | None = None
    idle_timeout: int | None = None
    interface: str | None = None  # the way to other hosts
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    no_api_key: bool = False
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 128

    @property
    def used_draft(self) -> str | None:
        return self.draft if self.speculate == "on" else None

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model


def parse_settings(options: Mapping[str, object]) -> Settings:
    """Settings from values as typed. An option that is None or `auto` keeps its default."""
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name not in _PARSERS:
            close = difflib.get_close_matches(name, _PARSERS, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(_PARSERS)}."
            raise InputError(f"There is no option named {name!r}.", remedy)
        if (parsed := checked_option(name, value)) is not None:
            values[name] = parsed
    settings = Settings(**values)
    if settings.tp and settings.split and settings.tp != len(settings.split):
        raise InputError(f"--split is for {len(settings.split)} ranks, but --tp is {settings.tp}.")
    if settings.cache and settings.context and settings.cache < settings.context:
        raise InputError(f"--cache must hold at least one context of {settings.context:,} tokens.")
    return settings


def checked_option(name: str, value: object, typed_as: str | None = None) -> object:
    try:
        return parse_option(name, value)
    except ValueError as error:
        shown = "that" if name == "api_key" else repr(value)
        raise InputError(f"{flag_of(typed_as or name)} cannot be {shown}: {error}.") from None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def environment_options() -> dict[str, str]:
    key = os.environ.get("TPLOCAL_API_KEY")
    return {"api_key": key} if key else {}


def as_typed(settings: Settings) -> dict[str, str]:
    """The options that differ from their defaults, as `parse_settings` takes them back."""
    values = {name: getattr(settings, name) for name in OPTION_NAMES}
    return {name: _typed(name, value) for name, value in values.items() if value != getattr(Settings(), name)}


def _typed(name: str, value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(_typed(name, item) for item in value)
    return with_unit(name, value) or (str(value).removesuffix(".0") if isinstance(value, float) else str(value))


def with_unit(name: str, value: object) -> str | None:
    """For the options that people type with one."""
    if name in ("context", "cache") and isinstance(value, int) and value % 1024 == 0:
        return f"{value // 1024}k"
    if name == "idle_timeout":
        if not isinstance(value, int):
            return "off"
        return next(f"{value // size}{unit}" for unit, size in (("h", 3600), ("m", 60), ("s", 1)) if not value % size)
    return None


def with_fix(settings: Settings, fix: Fix) -> Settings:
    options = as_typed(settings)
    if "tp" in dict(fix):  # the shares were for another number of ranks
        options.pop("split", None)
    return parse_settings(options | dict(fix))


def as_flags(fix: Fix) -> str:
    return " ".join(f"{flag_of(name)} {value}" for name, value in fix)


def parse_option(name: str, value: object) -> object:
    """Like each parser below, raises ValueError with the end of a sentence."""
    if value is None or (name in _AUTOMATIC and str(value).strip().lower() == "auto"):
        return None
    return _PARSERS[name](value)


def parse_text(value: object) -> str:
    # A key or a name may be all digits, which TOML reads as a number.
    text = str(value).strip() if type(value) in (str, int) else ""
    if not text or not text.replace("\N{NO-BREAK SPACE}", " ").isprintable():
        raise ValueError("it must be one line of text, in quotes")
    return text


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("it must be true or false")
    return word in ("true", "yes", "on", "1")


def whole_number(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"it must be a whole number from {low} to {high}")
        return int(text)

    return parse


def parse_positive(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 1e-6 <= number <= 1e9:
        raise ValueError("it takes numbers above zero")
    return number


def _tokens(value: object) -> int:
    count = parse_tokens(value)
    if count < 2:
        raise ValueError("a prompt and an answer need at least 2 tokens")
    return count


def _fraction(value: object) -> float:
    with suppress(ValueError):
        if (number := parse_positive(value)) <= 1:
            return number
    raise ValueError("it takes a fraction of the card's memory, such as 0.9")


def _idle_seconds(value: object) -> int | None:
    return None if str(value).strip().lower() in ("off", "none", "never", "false") else parse_seconds(value) or None


def _items(value: object) -> list[str]:
    items = [str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if not items or not all(items):
        raise ValueError("it takes a list such as 0,1 with no empty entry")
    return items


def _gpus(value: object) -> str | tuple[str, ...]:
    items = _items(value)
    if len(items) == 1 and items[0].lower() in ("all", "cpu"):
        return items[0].lower()
    if not all(item.isdecimal() or item.upper().startswith(("GPU-", "MIG-")) for item in items):
        raise ValueError("use all, cpu, or indices or UUIDs such as 0,1")
    return tuple(items)


def _origins(value: object) -> tuple[str, ...]:
    origins = tuple(item.lower().removesuffix("/") for item in _items(value)) if value != [] else ()
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII) for origin in origins):
        raise ValueError("it takes origins such as http://localhost:3000, or *")
    return origins


def _template(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("it takes a file or a template's text")
    return str(value)


def _lossy(*names: str) -> Callable[[object], str | None]:
    def parse(value: object) -> str | None:
        if (name := str(value).strip().lower()) not in (*names, "none"):
            raise ValueError(f"use {', '.join(names)} or none")
        return None if name == "none" else name

    return parse


def _switch(value: object) -> str:
    try:
        return "on" if parse_flag(value) else "off"
    except ValueError:
        raise ValueError("use on or off") from None


def _draft(value: object) -> str | None:
    return None if (name := parse_text(value)).lower() == "none" else name


def _dtype(value: object) -> str:
    name = str(value).strip().lower()
    name = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}.get(
        name, name
    )
    if name not in DTYPE_BYTES:
        raise ValueError(f"use auto, {', '.join(DTYPE_BYTES)}")
    return name


_PARSERS: dict[str, Callable[[object], object]] = {
    "model": parse_text,
    "gpus": _gpus,
    "tp": whole_number(1, MAX_RANKS),
    "split": lambda value: tuple(parse_positive(item) for item in _items(value)),
    "context": _tokens,
    "cache": _tokens,
    "max_batch": whole_number(1, MAX_BATCH),
    "gpu_memory_utilization": _fraction,
    "dtype": _dtype,
    "quantize": _lossy("fp8", "int4"),
    "kv_cache": _lossy("fp8"),
    "speculate": _switch,
    "draft": _draft,
    "chat_template": _template,
    "share_gpu": parse_flag,
    "stall_timeout": parse_positive,
    "idle_timeout": _idle_seconds,
    "interface": parse_text,
    "served_model_name": parse_text,
    "host": parse_text,
    "port": whole_number(0, 65535),
    "api_key": parse_text,
    "no_api_key": parse_flag,
    "cors_origins": _origins,
    "max_queue": whole_number(0, 4096),
}
OPTION_NAMES = tuple(_PARSERS)
API_OPTIONS = ("host", "port", "api_key", "no_api_key", "cors_origins", "max_queue")
# Those that take `auto`. A key or a template may be any text.
_AUTOMATIC = {"gpus", "speculate", *(name for name in OPTION_NAMES if getattr(Settings(), name) is None)}
_AUTOMATIC -= {"api_key", "chat_template"}

"""The launch options that every command shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tplocal.core.hardware.machine import Machine
from tplocal.core.settings import Settings, environment_options, parse_settings

# The options that were given, as typed, under the names of `Settings`.
Options = dict[str, object]
Model = Annotated[str, typer.Argument(help="A hub id or a folder.", metavar="MODEL", show_default=False)]
OptionalModel = Annotated[
    str | None, typer.Argument(help="A hub id or a folder.", metavar="[MODEL]", show_default=False)
]
ProfileName = Annotated[
    str | None, typer.Option("--profile", metavar="NAME_OR_FILE", help="Take the model and options from a profile.")
]
MachineName = Annotated[
    str | None,
    typer.Option("--machine", metavar="NAME_OR_FILE", help="Plan for this machine instead. See tplocal machine list."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Name: the placeholder for its value (None for a flag), and its help.
_LAUNCH = {
    "gpus": ("LIST", "all (the default), cpu, or indices or UUIDs such as 0,2."),
    "tp": ("N", "The number of ranks, or auto (the default)."),
    "split": ("LIST", "Each card's share of the model, such as 2,1,1."),
    "context": ("TOKENS", "The longest sequence, such as 8192 or 32k."),
    "cache": ("TOKENS", "The size of the KV cache, for all sequences together."),
    "max_batch": ("N", "The most sequences that run at once (32)."),
    "dtype": ("NAME", "auto (the default), bfloat16, float16 or float32."),
    "quantize": ("NAME", "fp8 or int4: shrink a 16-bit model while loading it, at some cost in quality."),
    "kv_cache": ("NAME", "fp8 halves the memory of the context, at a small cost in quality."),
    "speculate": ("on|off", "Verify several guessed tokens in one step, where that pays (on)."),
    "draft": ("MODEL", "A small model with the same tokenizer, to make the guesses."),
    "chat_template": ("FILE", "A Jinja chat template, in place of the model's own."),
    "share_gpu": (None, "Allow several ranks on one card, for testing."),
    "stall_timeout": ("SECONDS", "How long ranks may go without progress."),
}
_API = {
    "host": ("ADDRESS", "Where the API listens (127.0.0.1)."),
    "port": ("N", "The API's port (8000); 0 takes any free one."),
    "api_key": ("KEY", "The key that clients must send. Also read from TPLOCAL_API_KEY."),
    "no_api_key": (None, "Serve beyond loopback without a key."),
    "cors_origins": ("LIST", "Web pages that may call the API, such as http://localhost:3000."),
    "max_queue": ("N", "How many requests may wait (128). More get 429."),
}


def _parameter(name: str, placeholder: str | None, text: str, panel: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, help=text, metavar=placeholder, show_default=False, rich_help_panel=panel)
    annotation = Annotated[str | None, option] if placeholder else Annotated[bool | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees every shared option in place of the command's `options` parameter."""
    shared = [
        _parameter(name, placeholder, text, panel)
        for panel, table in (("Launch", _LAUNCH), ("API", _API))
        for name, (placeholder, text) in table.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
        command(options={name: value for name, value in values.items() if value not in (None, False)}, **arguments)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return wrapper


def machine_from(name: str | None) -> Machine | None:
    if name is None:
        return None

    from tplocal.profiles.machine_file import load_machine

    return load_machine(name)


def settings_from(
    options: Options, model: str | None, profile: str | None = None, machine: Machine | None = None
) -> Settings:
    """The command line wins over the environment, and that over the profile."""
    given = {**environment_options(), "model": model, **options}
    if profile is None:
        return parse_settings(given)

    from tplocal.core.hardware.discovery import discover
    from tplocal.profiles.store import load_profile

    saved = load_profile(profile)
    if "gpus" not in options:
        saved.check_cards(machine or discover())
    return saved.settings({name: value for name, value in given.items() if value is not None})

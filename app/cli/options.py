"""Typer parameters for the options that `Settings` declares, and for those that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from tplocal.app.cli import completion, vllm_flags
from tplocal.core.hardware.machine import Machine
from tplocal.core.option_spec import flag_of
from tplocal.core.settings import OPTIONS, Settings, environment_options, parse_settings

# The options that were given, as typed, under the names of `Settings`.
GivenOptions = dict[str, object]
# What a flag and an argument have in common.
MODEL_KEYWORDS: dict[str, Any] = {
    "help": OPTIONS["model"].help,
    "autocompletion": completion.for_option(OPTIONS["model"]),
    "show_default": False,
}
PROFILE_KEYWORDS: dict[str, Any] = {
    "metavar": "NAME_OR_FILE",
    "autocompletion": completion.profiles,
    "show_default": False,
}
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", **MODEL_KEYWORDS)]
OptionalModelArgument = Annotated[str | None, typer.Argument(metavar="[MODEL]", **MODEL_KEYWORDS)]
ProfileOption = Annotated[
    str | None, typer.Option("--profile", help="Take the model and options from a profile.", **PROFILE_KEYWORDS)
]
MachineOption = Annotated[
    str | None,
    typer.Option(
        "--machine",
        metavar="NAME_OR_FILE",
        help="Plan for this machine instead: cards such as 2x3090+3060, a file, or one of tplocal machine list.",
        autocompletion=completion.machines,
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _parameter(
    name: str,
    metavar: str | None,
    help_text: str,
    *,
    short_flags: tuple[str, ...] = (),
    completer: completion.Completer | None = None,
    hidden: bool = False,
) -> inspect.Parameter:
    """Typer takes any text, so that flags, profiles and Python all go through the option's own parser."""
    option = typer.Option(
        flag_of(name),
        *short_flags,
        help=help_text,
        metavar=metavar,
        show_default=False,
        hidden=hidden,
        autocompletion=completer,
    )
    annotation = Annotated[str | None, option] if metavar else Annotated[bool | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _own_parameters() -> Iterator[inspect.Parameter]:
    for name, option in OPTIONS.items():
        if name != "model":  # each command takes it in its own way
            yield _parameter(name, option.metavar, option.help, completer=completion.for_option(option))


def _vllm_parameters(*, hidden: bool) -> Iterator[inspect.Parameter]:
    for synonym, option in vllm_flags.SYNONYMS:
        yield _parameter(
            synonym.name,
            option.metavar,
            f"vLLM's name for {flag_of(option.name)}.",
            short_flags=synonym.short_flags,
            completer=completion.for_option(option),
            hidden=hidden,
        )
    for name, flag in vllm_flags.IGNORED.items():
        yield _parameter(name, flag.metavar, "From vLLM, and not needed here.", hidden=hidden)


def with_options(command: Callable[..., None], *, lists_vllm_flags: bool = False) -> Callable[..., None]:
    """Shows Typer every declared option in place of the command's `options` parameter, which receives those given."""
    shared = [*_own_parameters(), *_vllm_parameters(hidden=not lists_vllm_flags)]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
        given = {name: value for name, value in values.items() if value not in (None, False)}
        options, notes = vllm_flags.translate_vllm_flags(given)
        for note in notes:
            print(f"Note: {note}", file=sys.stderr)
        command(options=options, **arguments)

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
    options: GivenOptions, model: str | None, profile: str | None = None, machine: Machine | None = None
) -> Settings:
    """The command line wins over the environment, and that over the profile."""
    if profile is None and (profile := profile_named(model)):
        model = None
    given = {**environment_options(), "model": model, **options}
    if profile is None:
        return parse_settings(given)

    from tplocal.profiles.store import profile_settings

    return profile_settings(profile, given, machine)


def profile_named(model: str | None) -> str | None:
    """MODEL, if it is a profile's name."""
    if model is None or "/" in model:
        return None

    from tplocal.profiles.store import names_a_profile

    return model.removesuffix(".toml") if names_a_profile(model) else None

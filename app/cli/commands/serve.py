"""`serve` and `service`: serve a model without the terminal app, now or under systemd."""

from functools import partial
from typing import Annotated

import typer

from tplocal.app.cli.options import (
    PROFILE_KEYWORDS,
    GivenOptions,
    ModelArgument,
    profile_named,
    settings_from,
    with_options,
)
from tplocal.core.errors import InputError
from tplocal.core.units import format_seconds


@partial(with_options, lists_vllm_flags=True)
def serve(model: ModelArgument, options: GivenOptions) -> None:
    """Serve a model's API, without the terminal app."""
    from tplocal.app.cli.launching import run_headless

    run_headless(settings_from(options, model), profile_named(model))


def service(
    profile: Annotated[str, typer.Argument(help="The profile to serve.", **PROFILE_KEYWORDS)],
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give the memory back after so long unused, such as 15m.")
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the unit, and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a unit that was edited.")] = False,
) -> None:
    """Write a systemd user unit that serves a profile."""
    from tplocal.app.render.console import say
    from tplocal.app.render.wording import problem_text
    from tplocal.app.service.systemd import ServiceUnit
    from tplocal.core.text.printable import printable
    from tplocal.profiles.store import load_profile

    try:
        saved = load_profile(profile)
    except InputError as error:
        remedy = error.remedy or "A service needs a profile: tplocal profile save NAME MODEL"
        raise InputError(error.message, remedy, code=error.code) from None
    unit = ServiceUnit(saved, idle_timeout)
    for problem in unit.problems():
        say(problem_text(problem))
    if only_print:
        print(unit.text, end="")
        return
    unit.write(force=force)
    sleep = f"sleeps after {format_seconds(seconds)} unused" if (seconds := unit.idle_timeout) else "never sleeps"
    print(printable(f"Wrote {unit.path}, which {sleep}."))
    print(f"To start it:          systemctl --user daemon-reload && systemctl --user enable --now {unit.name}")
    print(f"If it runs already:   systemctl --user daemon-reload && systemctl --user restart {unit.name}")
    print("To start it at boot:  loginctl enable-linger")
    print(f"To follow its log:    journalctl --user -fu {unit.name}")

from typing import Annotated

import typer

from tplocal.app.options import PROFILE, Options


def service(
    profile: Annotated[str, typer.Argument(help="The profile to serve.", **PROFILE)],
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give the memory back after so long unused, such as 15m.")
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the unit, and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a unit that was edited.")] = False,
) -> None:
    """Write a systemd user unit that serves a profile."""
    from tplocal.app.console import say
    from tplocal.app.service.unit import Unit
    from tplocal.app.wording import problem_text
    from tplocal.core.text.printable import printable
    from tplocal.profiles.store import load_profile

    overrides: Options = {} if idle_timeout is None else {"idle_timeout": idle_timeout}
    unit = Unit(load_profile(profile), overrides)
    for problem in unit.problems():
        say(problem_text(problem))
    if only_print:
        print(unit.text, end="")
        return
    replaced = unit.write(force=force)
    start = f"restart {unit.name}" if replaced else f"enable --now {unit.name}"
    print(printable(f"Wrote {unit.path}"))
    print(f"To start it:          systemctl --user daemon-reload && systemctl --user {start}")
    print("To start it at boot:  loginctl enable-linger")
    print(f"To follow its log:    journalctl --user -fu {unit.name}")

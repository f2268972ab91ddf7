import json
from typing import Annotated

import typer

from tplocal.app.options import AsJson, OptionalModel, Options, ProfileName, settings_from, with_options
from tplocal.core.errors import MachineError


@with_options
def plan(
    options: Options,
    model: OptionalModel = None,
    profile: ProfileName = None,
    machine: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FILE", help="Plan for this machine instead. See tplocal machine list."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show whether a model fits, with how much context and how fast. Downloads no weights."""
    from tplocal.core.checkpoint.resolve import resolve
    from tplocal.core.hardware.discovery import discover
    from tplocal.core.plan.planner import make_plan

    if machine is None:
        target = discover()
    else:
        from tplocal.profiles.machine_file import load_machine

        target = load_machine(machine)
    settings = settings_from(options, model, profile, target)
    result = make_plan(resolve(settings.model), target, settings)
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        from rich.console import Console

        from tplocal.app.plan_view import plan_view
        from tplocal.app.wording import problem_text
        from tplocal.core.text.printable import printable

        console = Console()
        console.print(plan_view(result, with_problems=False), width=min(console.width, 110))
        for problem in result.problems:
            print(printable(f"\n{problem_text(problem)}"))
    raise typer.Exit(0 if result.fits else MachineError.exit_status)

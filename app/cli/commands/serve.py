"""`serve` and `service`: serve a model without the terminal app, now or under systemd."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from tplocal.app.cli.options import (
    PROFILE_KEYWORDS,
    GivenOptions,
    OptionalModelArgument,
    profile_named,
    settings_from,
    with_options,
)
from tplocal.app.cli.pool_options import (
    AllProfilesFlag,
    DefaultModelOption,
    PinOption,
    PoolFlags,
    ProfilesOption,
    profile_name,
)
from tplocal.core.errors import InputError

if TYPE_CHECKING:
    from tplocal.app.service.systemd import ServiceUnit
    from tplocal.profiles.schema import Profile


@partial(with_options, lists_vllm_flags=True)
def serve(
    options: GivenOptions,
    model: OptionalModelArgument = None,
    profiles: ProfilesOption = None,
    all_profiles: AllProfilesFlag = False,
    pins: PinOption = None,
    default_model: DefaultModelOption = None,
    detached: Annotated[bool, typer.Option("--detach", help="Return once it serves, and leave it running.")] = False,
) -> None:
    """Serve the API of a model, or of several profiles, headless."""
    from tplocal.app.cli.detaching import detach
    from tplocal.app.cli.launching import run_headless, run_pool

    pool = PoolFlags(profiles or [], all_profiles, pins or [], default_model)
    if model is None and not (profiles or all_profiles):
        raise InputError("There is nothing to serve.", "Give a MODEL, --profile or --all-profiles.")
    if model is not None and (profiles or all_profiles):
        raise InputError("Give either a MODEL or profiles, not both.", "For several, put --profile before each.")
    on_ready = detach() if detached else lambda: None
    if pool.makes_a_pool:
        run_pool(pool.settings(options), on_ready)
    elif profiles:
        run_headless(settings_from(options, None, profiles[0]), profile_name(profiles[0]), on_ready)
    else:
        run_headless(settings_from(options, model), profile_named(model), on_ready)


def service(
    profiles: Annotated[
        list[str] | None, typer.Argument(help="The profile to serve, or several for one port.", **PROFILE_KEYWORDS)
    ] = None,
    all_profiles: AllProfilesFlag = False,
    pins: PinOption = None,
    default_model: DefaultModelOption = None,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give the memory back after so long unused, such as 15m.")
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the unit, and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a unit that was edited.")] = False,
) -> None:
    """Write a systemd user unit that serves a profile, or several."""
    from tplocal.app.render.console import say
    from tplocal.app.render.wording import problem_text
    from tplocal.app.service.systemd import ServiceUnit
    from tplocal.core.text.printable import printable
    from tplocal.profiles.store import load_profile

    pool = PoolFlags(profiles or [], all_profiles, pins or [], default_model)
    if not (profiles or all_profiles):
        raise InputError("There is nothing to serve.", "Give a profile, or --all-profiles.")
    try:
        saved = [load_profile(each) for each in pool.profiles]
    except InputError as error:
        remedy = error.remedy or "A service needs a profile: tplocal profile save NAME MODEL"
        raise InputError(error.message, remedy, code=error.code) from None
    if pool.makes_a_pool:
        unit = _pool_unit(pool, saved, idle_timeout)
    else:
        unit = ServiceUnit.of_profile(saved[0], idle_timeout)
    for problem in unit.problems():
        say(problem_text(problem))
    if only_print:
        print(unit.text, end="")
        return
    unit.write(force=force)
    print(printable(f"Wrote {unit.path}, which {unit.sleeping}."))
    print(f"To start it:          systemctl --user daemon-reload && systemctl --user enable --now {unit.name}")
    print(f"If it runs already:   systemctl --user daemon-reload && systemctl --user restart {unit.name}")
    print("To start it at boot:  loginctl enable-linger")
    print(f"To follow its log:    journalctl --user -fu {unit.name}")


def _pool_unit(pool: PoolFlags, saved: "list[Profile]", idle_timeout: str | None) -> "ServiceUnit":
    from tplocal.app.render.console import say
    from tplocal.app.service.systemd import ServiceUnit, pool_unit_path
    from tplocal.profiles.store import load_profile, profile_folder

    settings = pool.settings({} if idle_timeout is None else {"idle_timeout": idle_timeout})
    for cause in settings.left_out:
        say(f"Warning: {cause}")
    arguments = [word for each in saved for word in ("--profile", str(each.path.absolute()))] or ["--all-profiles"]
    arguments += [f"--pin={name}" for name in sorted(settings.pinned)]
    arguments += [f"--default-model={settings.default}"] if settings.default else []
    saved = saved or [load_profile(str(profile_folder() / f"{name}.toml")) for name in settings.members]
    members = [(each, settings.members[each.path.stem]) for each in saved]
    return ServiceUnit(pool_unit_path(), "several profiles", arguments, members, idle_timeout)

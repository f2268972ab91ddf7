"""The flags that make a pool, and what they choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from tplocal.app.cli import completion
from tplocal.app.cli.options import PROFILE_KEYWORDS, GivenOptions, settings_from
from tplocal.core.errors import InputError, TplocalError
from tplocal.core.option_spec import flag_of
from tplocal.core.settings import OPTIONS, Settings

# Each has a few threads, sockets and a log, also while it sleeps.
MAX_MEMBERS = 50

ProfilesOption = Annotated[
    list[str] | None,
    typer.Option("--profile", help="Serve this profile, headless. Repeat it for several.", **PROFILE_KEYWORDS),
]
AllProfilesFlag = Annotated[bool, typer.Option("--all-profiles", help="Serve every saved profile behind one port.")]
PinOption = Annotated[
    list[str] | None,
    typer.Option(
        "--pin",
        metavar="NAME",
        help="Of several profiles, one that stays loaded. It may be repeated.",
        autocompletion=completion.profiles,
        show_default=False,
    ),
]
DefaultModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Of several profiles, the one that answers to unknown names.",
        autocompletion=completion.profiles,
    ),
]


@dataclass(frozen=True)
class PoolSettings:
    members: dict[str, Settings]  # by profile name; they agree on the API server's options
    pinned: frozenset[str]
    default: str | None
    left_out: list[str]  # why, for each saved profile that cannot be served

    @property
    def server(self) -> Settings:
        return next(iter(self.members.values()))


@dataclass(frozen=True)
class PoolFlags:
    profiles: Sequence[str]
    all_profiles: bool
    pins: Sequence[str]
    default: str | None

    def __post_init__(self) -> None:
        if self.all_profiles and self.profiles:
            raise InputError("Give either --all-profiles or the profiles, not both.")
        if (self.pins or self.default is not None) and not self.makes_a_pool:
            raise InputError("--pin and --default-model are for several profiles.", "Add them, or --all-profiles.")

    @property
    def makes_a_pool(self) -> bool:
        return self.all_profiles or len(self.profiles) > 1

    def settings(self, options: GivenOptions) -> PoolSettings:
        """The options hold for every member."""
        if "served_model_name" in options:
            raise InputError("Several models cannot share --served-model-name.", "Save it in each profile.")
        members, left_out = self._read_profiles(options)
        pinned = frozenset(map(profile_name, self.pins))
        default = None if self.default is None else profile_name(self.default)
        for flag, name in [*(("--pin", each) for each in sorted(pinned)), ("--default-model", default)]:
            if name is not None and name not in members:
                raise InputError(f"{flag} names {name}, which is not served.", f"These are: {', '.join(members)}")
        shared = _server_options(members)
        named = {
            name: replace(settings, served_model_name=_names(name, members), **shared)
            for name, settings in members.items()
        }
        return PoolSettings(named, pinned, default, left_out)

    def _read_profiles(self, options: GivenOptions) -> tuple[dict[str, Settings], list[str]]:
        from tplocal.profiles.store import profile_folder, profile_names

        profiles = list(dict.fromkeys(self.profiles))
        profiles = profiles or [str(profile_folder() / f"{name}.toml") for name in profile_names()]
        if len(profiles) > MAX_MEMBERS:
            message = f"One port serves at most {MAX_MEMBERS} profiles, not {len(profiles)}."
            raise InputError(message, "Choose some with --profile.")
        members: dict[str, Settings] = {}
        left_out = []
        for profile in profiles:
            name = profile_name(profile)
            if name in members:
                raise InputError(f"Two profiles are named {name}.", "Rename one of the files.")
            try:
                members[name] = _member_settings(options, profile)
            except TplocalError as error:
                if not self.all_profiles:
                    raise
                left_out.append(f"{name} is left out. {error.message}")
        if not members:
            cause = left_out[0] if left_out else "No profile is saved."
            raise InputError(f"There is nothing to serve. {cause}", "Save one with: tplocal profile save NAME MODEL")
        return members, left_out


def profile_name(name_or_file: str) -> str:
    return Path(name_or_file).name.removesuffix(".toml")


def _member_settings(options: GivenOptions, profile: str) -> Settings:
    settings = settings_from(options, None, profile)
    if settings.interface:
        raise InputError(f"The profile {profile_name(profile)} is for several hosts, which torchrun must start.")
    return settings


def _names(name: str, members: dict[str, Settings]) -> tuple[str, ...]:
    """The profile's name, and those that it gives the model unless another profile has them too."""
    others = [(other, *each.served_names) for other, each in members.items() if other != name]
    taken = {each for names in others for each in names}
    own = members[name].served_names if members[name].served_model_name else ()
    return tuple(dict.fromkeys([name, *(each for each in own if each not in taken)]))


def _server_options(members: dict[str, Settings]) -> dict[str, object]:
    """One profile's key guards all. Any other difference is the user's to settle: a host could expose the others."""
    shared = {}
    for option in (each for each in OPTIONS.values() if each.api_server):
        holders = {getattr(settings, option.name): name for name, settings in members.items()}
        if option.secret and len(holders) > 1:
            holders.pop(None, None)
        if len(holders) > 1:
            first, second, *_ = holders.values()
            message = f"The profiles {first} and {second} differ in {option.name}, and they share one API."
            flag = f"Give {flag_of(option.name)}, which then holds for all, or save" if option.metavar else "Save"
            raise InputError(message, f"{flag} the same in both.")
        [shared[option.name]] = holders
    return shared

"""The `tplocal` command. Commands import what they need when they run, which keeps `--help` quick."""

import os
import shlex
from typing import Annotated, Any

import typer

from tplocal.app.cli.commands import chat, connect, diagnostics, instances, library, plan, profile, serve
from tplocal.app.cli.options import (
    MODEL_KEYWORDS,
    GivenOptions,
    MachineOption,
    machine_from,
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
from tplocal.app.cli.several_values import SeveralValuesGroup, with_dashes
from tplocal.app.tui.main import run_terminal_app
from tplocal.core.errors import InputError


class _RootGroup(SeveralValuesGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """The commands come first, where Click would put them after a hundred lines of options."""
        self.format_commands(ctx, formatter)
        with formatter.section("Options"):
            formatter.write_dl([record for each in self.get_params(ctx) if (record := each.get_help_record(ctx))])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Tells somebody who names a model in place of a command where the name goes."""
        word = args[0]
        is_model = "/" in word or ":" in word or word.lower().endswith(".gguf") or os.path.exists(word)  # noqa: PTH110 (Path.exists raises for a long name)
        if is_model and word not in self.commands and not ctx.resilient_parsing:
            model = shlex.quote(word)
            raise InputError(
                f"There is no command named {word}. If that is a model, say what to do with it.",
                f"tplocal serve {model} starts the API, tplocal chat {model} a chat, "
                f"and tplocal --model {model} the terminal app.",
            )
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_RootGroup,
    # Rich's help takes twice as long as the plain one.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": with_dashes,
    },
)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)
app.command("plan")(plan.plan)
app.command("models")(library.models)
app.command("pull")(library.pull)
app.command("rm")(library.rm)
app.command("service")(serve.service)
app.command("ps")(instances.ps)
app.command("attach")(instances.attach)
app.command("connect")(connect.connect)
app.command("logs")(instances.logs)
app.command("stop")(instances.stop)
app.command("doctor")(diagnostics.doctor)
app.command("bench")(diagnostics.bench)
app.command("selftest")(diagnostics.selftest)
app.add_typer(profile.app, name="profile")
app.add_typer(plan.machine_app, name="machine")


@app.callback(invoke_without_command=True)
@with_options
def root(
    invocation: typer.Context,
    options: GivenOptions,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", **MODEL_KEYWORDS)] = None,
    profiles: ProfilesOption = None,
    all_profiles: AllProfilesFlag = False,
    pins: PinOption = None,
    default_model: DefaultModelOption = None,
    start: Annotated[bool, typer.Option("--start", help="Launch at once and open the chat.")] = False,
    machine_name: MachineOption = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run a language model across the GPUs of this machine. Without a command, opens the terminal app."""
    if version:
        from importlib.metadata import version as installed_version

        print(f"tplocal {installed_version('tplocal')}")
        raise typer.Exit
    if command := invocation.invoked_subcommand:
        if options or model or start or profiles or all_profiles or pins or default_model or machine_name:
            raise InputError(f"Options go after the command, as in: tplocal {command} MODEL --tp 2")
        return
    if start and machine_name is not None:
        raise InputError("--start launches on this machine, and --machine plans for another.", "Leave one out.")
    pool = PoolFlags(profiles or [], all_profiles, pins or [], default_model)
    if pool.makes_a_pool:
        if start or model or machine_name is not None:
            raise InputError("Several profiles are served headless.", "Leave out --start, --model and --machine.")
        from tplocal.app.cli.launching import run_pool

        run_pool(pool.settings(options))
        return
    other_machine = machine_from(machine_name)
    settings = settings_from(options, model, profiles[0] if profiles else None, other_machine)
    if profiles and not (start or other_machine):
        from tplocal.app.cli.launching import run_headless

        run_headless(settings, profile_name(profiles[0]))
        return
    if start and not settings.model:
        raise InputError("--start needs a model.", "Add --model with a hub id or a folder.")
    run_terminal_app(settings, start=start, machine=other_machine)

"""The `tplocal` command. Commands import what they need when they run, which keeps `--help` quick."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tplocal.app.commands import bench, chat, doctor, machine, plan, profile, serve
from tplocal.app.options import Options, settings_from, with_options
from tplocal.core.errors import InputError, StoppedError, TplocalError

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)
app.command("plan")(plan.plan)
app.command("doctor")(doctor.doctor)
app.command("bench")(bench.bench)
app.add_typer(profile.app, name="profile")
app.add_typer(machine.app, name="machine")


@app.callback(invoke_without_command=True)
@with_options
def root(
    invocation: typer.Context,
    options: Options,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder.")] = None,
    profile_name: Annotated[
        str | None,
        typer.Option("--profile", metavar="NAME_OR_FILE", help="Launch this profile and serve it, headless."),
    ] = None,
    start: Annotated[bool, typer.Option("--start", help="Launch at once and open the chat.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run a language model across the GPUs of this machine. Without a command, opens the terminal app."""
    if version:
        from importlib.metadata import version as installed_version

        print(f"tplocal {installed_version('tplocal')}")
        raise typer.Exit
    if command := invocation.invoked_subcommand:
        if options or model or start or profile_name:
            raise InputError(f"Options go after the command, as in: tplocal {command} MODEL --tp 2")
        return
    settings = settings_from(options, model, profile_name)
    if profile_name is not None and not start:
        from tplocal.app.headless import run_headless

        run_headless(settings)
        return
    if start and not settings.model:
        raise InputError("--start needs a model.", "Add --model with a hub id or a folder.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("The terminal app needs a terminal.", "In a script, use tplocal serve or tplocal chat.")

    from tplocal.app.tui.app import TplocalApp

    application = TplocalApp(settings, start=start)
    try:
        application.run()
    finally:
        application.shut_down()
    raise typer.Exit(application.return_code or 0)


class _StopRequested(BaseException):
    """Not an `Exception`, since a signal can raise it inside any `except Exception`."""


def _request_stop(number: int, frame: object) -> NoReturn:
    raise _StopRequested(number)


def main() -> None:
    if sys.stdin is None:
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115 (it stays open)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
            signal.signal(number, _request_stop)
    try:
        app(prog_name="tplocal")
    except _StopRequested as stop:
        # For these two commands, 0 is a verdict.
        sys.exit(128 + stop.args[0] if sys.argv[1:2] in (["doctor"], ["plan"]) else 0)
    except StoppedError:
        pass
    except TplocalError as error:
        from tplocal.app.console import print_failure

        print_failure(error)
        sys.exit(error.exit_status)
    except OSError as error:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"Error: {error}")

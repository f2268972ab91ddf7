"""The process's entry point: signals, and how a failure becomes an exit status."""

import codecs
import io
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from tplocal.core.errors import StoppedError, TplocalError

# What our own bars and figures, and Rich's shortened cells, become in a locale that lacks them.
_PLAIN_CHARACTERS = str.maketrans("█▓▒■·…", "#=+#.~")


class _StopRequested(BaseException):
    """Not an `Exception`, since a signal can raise it inside any `except Exception`."""


def _request_stop(number: int, frame: object) -> NoReturn:
    # Programs repeat these, and a second one would cut the clean-up short. A second Ctrl+C is meant to.
    for repeated in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(repeated, lambda number, frame: None)
    raise _StopRequested(number)


def _in_plain_characters(error: UnicodeError) -> tuple[str | bytes, int]:
    """A codec's error handler. Any other character is escaped, and an undecodable byte of a path stays that byte."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_PLAIN_CHARACTERS)
    pieces = (
        each.encode("ascii", "surrogateescape" if "\udc80" <= each <= "\udcff" else "backslashreplace") for each in text
    )
    return b"".join(pieces), error.end


def _prepare_streams() -> None:
    if sys.stdin is None:
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115 (it stays open)
    codecs.register_error("tplocal-plain", _in_plain_characters)
    # Typed bytes that the locale cannot decode reach the prompt's own check, which refuses them.
    for stream, errors in (
        (sys.stdin, "surrogateescape"),
        (sys.stdout, "tplocal-plain"),
        (sys.stderr, "tplocal-plain"),
    ):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def _drop_unwritten_messages() -> None:
    """Python flushes stderr once more as it exits, and a full disk would then turn the exit status into 120."""
    try:
        if sys.stderr:
            sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _run() -> None:
    if sys.argv[1:] or "_TPLOCAL_COMPLETE" in os.environ:  # a shell asks for completions through the variable
        from tplocal.app.cli.root import app

        app(prog_name="tplocal")
    else:
        # With nothing to parse, importing Typer would only delay the first paint.
        from tplocal.app.tui.main import run_terminal_app
        from tplocal.core.settings import environment_options, parse_settings

        run_terminal_app(parse_settings(environment_options()))


def main() -> None:
    _prepare_streams()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
            signal.signal(number, _request_stop)
    try:
        _run()
    except _StopRequested as stop:
        # For these commands, 0 is a verdict.
        verdicts = ("doctor", "plan", "selftest", "models", "pull", "rm")
        sys.exit(128 + stop.args[0] if sys.argv[1:] and sys.argv[1] in verdicts else 0)
    except StoppedError:
        pass
    except TplocalError as error:
        from tplocal.app.render.console import print_failure

        print_failure(error)
        sys.exit(error.exit_status)
    except OSError as error:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"Error: {error}")
    finally:
        _drop_unwritten_messages()

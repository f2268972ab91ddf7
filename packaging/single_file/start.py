"""Run tplocal from its private environment, which is set up first if need be."""

import os
import sys

import record
from release import DIGEST, VERSION

_FIRST_HELP = f"""\
Usage: tplocal [OPTIONS] COMMAND [ARGS]...

  Run a language model across the GPUs of this machine. Without a command, opens the terminal app.

tplocal is not set up yet. Any other command, such as `tplocal doctor`, first installs it and the build of torch that
suits this machine into {record.ENVIRONMENT}.
With a card, that downloads about 3 GB and takes about 6 GB of disk. After that, --help lists every command and option.

To choose torch yourself, set TPLOCAL_TORCH to pip's arguments, such as "torch==2.13.0"."""


def _current(known: dict[str, object]) -> bool:
    wanted = {"release": DIGEST, "python": record.interpreter(), "hardware": record.hardware()}
    if asked := os.environ.get("TPLOCAL_TORCH"):
        wanted["asked"] = asked
    return all(known.get(name) == value for name, value in wanted.items())


def _run(arguments: list[str]) -> None:
    os.execv(record.PYTHON, [str(record.PYTHON), "-P", "-m", "tplocal", *arguments])


def main() -> None:
    arguments, known = sys.argv[1:], record.read()
    if _current(known):
        _run(arguments)
    elif arguments == ["--version"]:
        print(f"tplocal {VERSION}")
    elif arguments in (["-h"], ["--help"]) and "release" not in known:
        print(_FIRST_HELP)
    elif "_TPLOCAL_COMPLETE" not in os.environ:  # the Tab key starts no download
        from setting_up import set_up

        set_up(_current)
        _run(arguments)

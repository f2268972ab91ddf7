"""Install torch and tplocal into the private environment. Whatever ends it early, the next run mends it."""

import fcntl
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import record
from choosing import Choice, choose
from release import DIGEST, PIP_WHEEL, VERSION, WHEEL

# Not /tmp, which may be too small for torch.
_SCRATCH = record.HOME / "environment.scratch"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def set_up(current: Callable[[dict[str, Any]], bool]) -> None:
    try:
        record.HOME.mkdir(parents=True, exist_ok=True)
        with (record.HOME / "environment.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say("Waiting for another set-up to end.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not current(earlier := record.read()):
                try:
                    _update(earlier, lock.fileno())
                finally:
                    shutil.rmtree(_SCRATCH, ignore_errors=True)
    except KeyboardInterrupt:
        _say("\nSet-up was interrupted. Run tplocal again: finished downloads are kept.")
        sys.exit(130)
    except OSError as error:
        sys.exit(f"Error: set-up failed: {error}\n  It writes to {record.HOME}. XDG_DATA_HOME moves that.")
    except ValueError as error:
        sys.exit(f"Error: set-up failed: {error}\n  Check TPLOCAL_TORCH and XDG_DATA_HOME.")


def _update(earlier: dict[str, Any], lock_fd: int) -> None:
    choice = choose(earlier)
    wanted = {"python": record.interpreter(), "build": choice.build, "asked": choice.asked}
    # pip takes a package that it installed by half for a whole one, so nothing of an unfinished set-up is kept.
    keeps_torch = "release" in earlier and all(earlier.get(name) == value for name, value in wanted.items())
    if not keeps_torch or earlier["release"] != DIGEST:
        record.write({name: earlier[name] for name in ("build", "asked") if name in earlier})
        _install(None if keeps_torch else choice, lock_fd)
        os.sync()  # or a power cut could leave the record without the files
    record.write(wanted | {"release": DIGEST, "python": record.interpreter(), "hardware": record.hardware()})


def _install(torch: Choice | None, lock_fd: int) -> None:
    def pip(*arguments: str) -> bool:
        # This copy of pip needs neither python3-venv nor python3-pip. It holds the lock too, in case it outlives us.
        command = [str(record.PYTHON), "-I", str(_SCRATCH / PIP_WHEEL / "pip"), "install", "--no-user", *arguments]
        variables = os.environ | {"TMPDIR": str(_SCRATCH), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=variables, pass_fds=[lock_fd])
        return done.returncode == 0

    _say(f"Setting up tplocal {VERSION} in {record.ENVIRONMENT}")
    with zipfile.ZipFile(Path(__file__).parent) as archive:
        wheel, pip_wheel = (archive.extract(name, _SCRATCH) for name in (WHEEL, PIP_WHEEL))
    if torch:
        _say("[1/3] Making a private Python environment")
        venv.create(record.ENVIRONMENT, clear=True, symlinks=True)
        _say(f"[2/3] Installing torch, {torch.reason}")
        if not any(pip(*arguments) for arguments in torch.attempts):
            _fail("torch", 'For a mirror or another build, set TPLOCAL_TORCH="torch --index-url URL".')
        _say("[3/3] Installing tplocal and its libraries")
        installed = pip(wheel, pip_wheel)  # pip as well, for the commands that doctor gives
    else:
        # pip takes two builds of one version for the same.
        installed = pip("--force-reinstall", "--no-deps", wheel) and pip("--quiet", wheel)
    if not installed:
        _fail("tplocal's libraries", "")
    _say("Set-up is done.")


def _fail(what: str, further: str) -> None:
    free = shutil.disk_usage(record.HOME).free / 2**30
    advice = f"Check the connection and the disk ({free:.1f} GiB free), and run tplocal again. {further}"
    sys.exit(f"Error: {what} could not be installed; pip's reason is above.\n  {advice}".rstrip())

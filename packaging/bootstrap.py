"""Set this checkout up in .venv, then open the app or run the tests. Needs only Python.

python3 packaging/bootstrap.py [tplocal's arguments]
python3 packaging/bootstrap.py test [pytest's arguments]
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def run(command: "list[str]", advice: str) -> None:
    if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(f"Set-up failed. {advice}")


def set_up(extras: str) -> None:
    # The stamp is written last, so an interrupted set-up simply runs again.
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()[:16]
    stamp = VENV / f"installed-{digest}{extras}"
    if stamp.exists() and PYTHON.exists():
        return
    print(f"Setting up {VENV}. With torch, the first time takes a few minutes.", file=sys.stderr)
    if not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
        run([sys.executable, "-m", "venv", str(VENV)], "On Debian or Ubuntu: sudo apt install python3-venv")
    run([str(PYTHON), "-m", "pip", "install", "--editable", f".{extras}"], "Check the connection and run this again.")
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this script is what an older Python runs first)
        sys.exit("tplocal needs Python 3.11 or newer.")
    arguments = sys.argv[1:]
    if arguments[:1] == ["test"]:
        set_up("[dev]")
        os.chdir(ROOT)
        os.execv(PYTHON, [str(PYTHON), "-P", "-m", "pytest", *arguments[1:]])
    set_up("")
    os.execv(PYTHON, [str(PYTHON), "-P", "-m", "tplocal", *arguments])


if __name__ == "__main__":
    main()

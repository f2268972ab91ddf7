"""Where the private environment lies, and what is known of it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

_VERSION = 1
_data_home = os.environ.get("XDG_DATA_HOME", "")
HOME = (Path(_data_home) if _data_home.startswith("/") else Path.home() / ".local" / "share") / "tplocal"
ENVIRONMENT = HOME / "environment"
PYTHON = ENVIRONMENT / "bin" / "python"
_PATH = HOME / "environment.json"


def read() -> dict[str, Any]:
    """Empty if there is none. `release` is present only once a set-up has finished."""
    with suppress(OSError, ValueError):
        if isinstance(stored := json.loads(_PATH.read_bytes()), dict) and stored.get("version") == _VERSION:
            return stored
    return {}


def write(facts: dict[str, Any]) -> None:
    draft = _PATH.with_suffix(".draft")
    draft.write_text(json.dumps(facts | {"version": _VERSION}, indent=2))
    draft.replace(_PATH)


def interpreter() -> str:
    """An upgrade of the system can remove the environment's Python, or put another version behind its link."""
    return str(PYTHON.resolve()) if PYTHON.exists() else ""


def hardware() -> str:
    """Changes with the driver and the cards. Asking nvidia-smi at every start could take seconds."""
    with suppress(OSError):
        driver = Path("/proc/driver/nvidia")
        cards = sorted(path.name for path in (driver / "gpus").iterdir())
        return " ".join([(driver / "version").read_text().partition("\n")[0], *cards])
    return ""

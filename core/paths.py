"""Paths as people type them. Unlike pathlib's methods, these never raise for an odd name or an unknown user."""

import os
from pathlib import Path


def expanded(typed: str) -> Path:
    return Path(os.path.expanduser(typed))


def exists(path: Path) -> bool:
    return os.path.exists(path)


def is_file(path: Path) -> bool:
    return os.path.isfile(path)

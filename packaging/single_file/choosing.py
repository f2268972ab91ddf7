"""Which torch to install."""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from typing import Any, NamedTuple

from builds import CPU, CUDA_13, CUDA_BUILDS, Capability, best_build, usable_cards


class Choice(NamedTuple):
    build: str  # empty where the user has chosen
    asked: str
    reason: str
    attempts: list[list[str]]  # pip's arguments


def _query(field: str) -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
        # A card that has fallen off the bus spoils the exit status, but not the other cards' lines.
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        return [line.strip() for line in answer.stdout.splitlines() if re.fullmatch(r"\s*\d+(\.\d+)+\s*", line)]
    return []


def _cards() -> tuple[int | None, list[Capability]]:
    drivers = _query("driver_version")
    known: list[Capability] = [(int(each.split(".")[0]), int(each.split(".")[1])) for each in _query("compute_cap")]
    return int(drivers[0].split(".")[0]) if drivers else None, known or [None for _ in drivers]


def choose(earlier: dict[str, Any]) -> Choice:
    """An installed build stays while no other runs more cards, as after a newer driver or under a broken one."""
    if asked := os.environ.get("TPLOCAL_TORCH") or earlier.get("asked"):
        return Choice("", asked, f"as TPLOCAL_TORCH chose: {asked}", [shlex.split(asked)])
    driver, cards = _cards()
    installed = [build for build in CUDA_BUILDS if build.name == earlier.get("build")]
    build = max([*installed, best_build(driver, cards)], key=lambda build: usable_cards(build, driver, cards))
    if not cards:
        reason = "as nvidia-smi shows no card"
    elif build == CPU:
        reason = f"as no build runs these cards under driver {driver}. With a newer driver, set-up runs again"
    else:
        reason = f"which runs {usable_cards(build, driver, cards)} of {len(cards)} cards under driver {driver}"
    own_index, pypi = ["torch>=2.11", "--index-url", build.index_url], ["torch>=2.11"]
    # PyPI's build runs on a CPU too, and is only larger.
    attempts = {CUDA_13: [pypi], CPU: [own_index, pypi]}.get(build, [own_index])
    return Choice(build.name, "", f"the {build.name} build, {reason}", attempts)

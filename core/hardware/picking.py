"""The cards that --gpus names, and what stands in their way."""

from collections.abc import Sequence

from tplocal.core.errors import InputError, Problem
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.hardware.torch_build import build_problems
from tplocal.core.hardware.visible import with_uuid_prefix
from tplocal.core.settings import Settings


def hardware_problems(machine: Machine, picked: Sequence[Gpu], settings: Settings) -> tuple[Problem, ...]:
    """A launch on the CPU by choice is not troubled by the driver."""
    return (*(machine.problems if settings.gpus != "cpu" else ()), *build_problems(machine, picked))


def pick_gpus(machine: Machine, settings: Settings) -> list[Gpu]:
    """Empty for the CPU. With `--share-gpu` a card may appear more than once."""
    if isinstance(settings.gpus, str):
        return list(machine.gpus) if settings.gpus == "all" else []
    picked = [_find(machine, name) for name in settings.gpus]
    if not settings.share_gpu and (twice := next((gpu for gpu in picked if picked.count(gpu) > 1), None)):
        raise InputError(
            f"GPU {twice.index} is named twice.",
            "Name each card once. To test several ranks on one card, add --share-gpu.",
            code="duplicate-gpu",
        )
    return picked


def _find(machine: Machine, name: str) -> Gpu:
    if name.isdecimal():
        found = [gpu for gpu in machine.gpus if gpu.index == int(name)]
    else:
        found = with_uuid_prefix(machine.gpus, name)
    if len(found) == 1:
        return found[0]
    if found:
        uuids = ", ".join(gpu.uuid for gpu in found)
        raise InputError(f"{name} matches several GPUs.", f"Use one of: {uuids}", code="missing-gpu")
    cards = ", ".join(f"{gpu.index} ({gpu.short_name})" for gpu in machine.gpus)
    remedy = f"Choose from {cards}, or use --gpus all." if cards else "No GPU was found; use --gpus cpu."
    reasons = "".join(f" {problem.message}" for problem in machine.problems)
    raise InputError(f"There is no GPU {name} on {machine.name}.{reasons}", remedy, code="missing-gpu")

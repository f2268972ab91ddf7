"""Expected failures. Each says what happened and what to try, and carries its exit status."""

import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Literal

from msgspec import Struct

# A remedy that is only a change of settings: the options' names, and their values as they would be typed.
Fix = tuple[tuple[str, str], ...]


def change(**options: object) -> Fix:
    return tuple((name, str(value)) for name, value in options.items())


def pip_command(verb: Literal["install", "uninstall"], *, local: bool = True) -> str:
    """For a remedy that changes this installation's packages. Another machine is taken to use pipx."""
    python = shlex.quote(sys.executable)
    arguments = "uninstall -y" if verb == "uninstall" else verb
    if not local or (Path(sys.prefix) / "pipx_metadata.json").exists():
        return f"pipx runpip tplocal {arguments}"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip {arguments}"
    return f"uv pip {verb} --python {python}"


class Problem(Struct, frozen=True):
    """A finding that is reported rather than raised. Only an `error` prevents a launch."""

    code: str
    severity: Literal["error", "warning", "info"]
    message: str
    remedy: str = ""
    fix: Fix = ()

    @property
    def label(self) -> str:
        return "Note:" if self.severity == "info" else f"{self.severity.capitalize()}:"

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "severity": self.severity, "message": self.message, "remedy": self.remedy}


class TplocalError(Exception):
    """The base of every failure that is shown without a traceback."""

    exit_status = 1

    def __init__(self, message: str, remedy: str = "", *, code: str = "", evidence: str = "", fix: Fix = ()) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.code = code
        self.evidence = evidence
        self.fix = fix
        self.log_path: str | None = None  # set once ranks have run

    @property
    def problem(self) -> Problem:
        return Problem(self.code, "error", self.message, self.remedy, self.fix)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


class InputError(TplocalError):
    """An option, a model or a request cannot be used as given."""

    exit_status = 2


class ContextOverflowError(InputError):
    """A prompt leaves no room for an answer. `prompt_tokens` is an estimate if the text was not read to its end."""

    def __init__(self, message: str, remedy: str, *, prompt_tokens: int, context: int) -> None:
        super().__init__(message, remedy, code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.context = context


class MachineError(TplocalError):
    """The model does not fit this machine, or the machine failed a check."""

    exit_status = 3

    @classmethod
    def from_problem(cls, problem: Problem) -> "MachineError":
        return cls(problem.message, problem.remedy, code=problem.code, fix=problem.fix)


class RankError(TplocalError):
    """A rank raised, died or stalled."""

    exit_status = 4


class StoppedError(TplocalError):
    """The launch was stopped on request before this work could finish."""

    exit_status = 0

    def __init__(self) -> None:
        super().__init__("The model was stopped.", code="stopped")

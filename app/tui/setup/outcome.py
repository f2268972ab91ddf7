"""What the setup's panels show of a plan. It is plain data, so that they are drawn before the planner is imported."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rich.console import RenderableType

from tplocal.core.errors import Fix, Problem

State = Literal["pending", "fits", "too-large", "refused", "choose"]
Tone = Literal["good", "warn", "bad", "label"]
# Inside a line of text, `$text-muted` comes out at full strength.
MUTED = "$foreground 68%"
BEARABLE_RATE = 4  # tokens a second


class Figure(NamedTuple):
    value: str
    label: str


NO_FIGURES = tuple(Figure("-", label) for label in ("context", "tok/s writing", "tok/s reading", "to download"))


class MemoryUse(NamedTuple):
    """What a plan takes of a card, of host RAM or of /dev/shm, in bytes."""

    weights: int = 0
    cache: int = 0
    working: int = 0
    is_short: bool = False
    role: str = ""  # a card's replica and layers, or what lies in host RAM

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


@dataclass(frozen=True)
class Outcome:
    model: str = ""
    state: State = "pending"
    about: str = ""  # its family, parameters and format
    caveat: str = ""  # under the badge: what is short, what makes it fit, or that it is slow
    figures: tuple[Figure, ...] = NO_FIGURES
    summary: str = ""  # the placement and the plan's other parts, in a line
    problems: tuple[Problem, ...] = ()
    remarks: tuple[tuple[str, str], ...] = ()  # each under its heading
    cards: Mapping[str, MemoryUse] = field(default_factory=dict)  # by UUID
    ram: MemoryUse = field(default_factory=MemoryUse)
    shm: MemoryUse = field(default_factory=MemoryUse)
    whole: RenderableType = ""  # as `tplocal plan` prints it
    whole_in_columns: RenderableType = ""

    @property
    def obstacle(self) -> Problem | None:
        """What prevents a launch. An outage of the hub does not, since a launch asks again."""
        errors = (each for each in self.problems if each.severity == "error")
        return next((each for each in errors if each.code not in ("offline", "hub-unavailable")), None)

    @property
    def fix(self) -> Fix:
        return next((problem.fix for problem in self.problems if problem.fix), ())


@dataclass(frozen=True)
class Fit:
    """A plan in the few cells of a table's row. 0 stands for a figure that is unknown."""

    mark: str = ""
    detail: str = ""
    tone: Tone = "label"
    size_bytes: int = 0
    parameters: int = 0
    format: str = ""
    placement: str = ""
    context: int = 0
    tokens_per_second: float = 0.0
    prompt_tokens_per_second: float = 0.0
    batch_tokens_per_second: float = 0.0
    comfortable: bool = False  # enough to be suggested


class Choice(NamedTuple):
    """Another plan or another quantisation, and the settings that give it."""

    label: str
    fit: Fit
    fix: Fix
    is_current: bool = False


def short_tokens(count: int) -> str:
    """As the context is typed, rounded down."""
    return f"{count // 1024}k" if count >= 1024 else str(count)


def short_rate(tokens_per_second: float) -> str:
    if not tokens_per_second:
        return "-"
    if tokens_per_second >= 9999.5:
        return f"{tokens_per_second / 1000:.0f}k"
    return f"{tokens_per_second:.{0 if tokens_per_second >= 9.95 else 1}f}"

"""Bars and sparklines as text, on a fixed scale, so that a glance compares them."""

from collections.abc import Sequence

from rich.text import Text

# Without the full block, so that the lines of several ranks do not run into each other.
_LEVELS = "▁▂▃▄▅▆▇"


def bar(share: float, width: int, style: str = "green") -> Text:
    filled = round(min(1.0, max(0.0, share)) * width)
    return Text.assemble(("■" * filled, style), ("·" * (width - filled), "dim"))


def strain(share: float) -> str:
    return "green" if share < 0.6 else "yellow" if share < 0.9 else "red"


def sparkline(values: Sequence[float], top: float, width: int, style: str = "cyan") -> Text:
    """The latest values, newest on the right."""
    shares = [min(1.0, max(0.0, value / top)) if top else 0.0 for value in list(values)[-width:]] if width else []
    return Text("".join(_LEVELS[round(share * (len(_LEVELS) - 1))] for share in shares).rjust(width), style)

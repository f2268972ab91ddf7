"""A flag with several values, as in `--served-model-name a b`. That is argparse's nargs="+", which Click lacks."""

import json
from typing import Any

from typer.core import TyperGroup

from tplocal.core.settings import OPTIONS


def with_dashes(flag: str) -> str:
    """vLLM reads an underscore in a flag as a dash."""
    return flag.replace("_", "-")


class SeveralValuesGroup(TyperGroup):
    """Before Click sees the command line, such a flag's values become one word: a JSON list, which its parser reads."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        command: Any = self
        depth = 0
        while depth < len(args) and args[depth] in getattr(command, "commands", ()):
            command = command.commands[args[depth]]
            depth += 1
        return super().parse_args(ctx, args[:depth] + _gather_values(command, args[depth:]))


def _gather_values(command: Any, words: list[str]) -> list[str]:
    """The command's own arguments are served first, so `--served-model-name a MODEL` has one name."""
    options = [each for each in command.params if each.param_type_name == "option"]
    takes_value = {flag: option.name for option in options if not option.is_flag for flag in option.opts}
    first_values: dict[int, int | None] = {}  # for each bare word's position, that of the value which it may join
    first_value = None
    positions = iter(range(len(words)))
    for position in positions:
        word = words[position]
        if word == "--" or word in getattr(command, "commands", ()):
            first_values |= dict.fromkeys(positions)
        elif not word.startswith("-"):
            first_values[position] = first_value
        elif name := takes_value.get(with_dashes(word)):
            value = next(positions, None)
            first_value = value if name in OPTIONS and OPTIONS[name].several else None
        else:
            first_value = None

    surplus = len(first_values) - (len(command.params) - len(options))
    joining = [(position, first) for position, first in first_values.items() if first is not None]
    lists: dict[int, list[str]] = {}
    moved = set()
    for position, first in joining[: max(0, surplus)]:
        lists.setdefault(first, [words[first]]).append(words[position])
        moved.add(position)
    return [json.dumps(lists[at]) if at in lists else word for at, word in enumerate(words) if at not in moved]

"""`ps`, `attach`, `logs` and `stop`: the running instances."""

import json
import shutil
import textwrap
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from tplocal.app.cli import completion
from tplocal.app.cli.options import JsonFlag
from tplocal.core.errors import InputError, TplocalError
from tplocal.core.text.printable import printable

if TYPE_CHECKING:
    from tplocal.app.instance.protocol import Status

InstanceArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME]",
        help="A name or pid from tplocal ps, if several run.",
        show_default=False,
        autocompletion=completion.instances,
    ),
]
_EXIT_SECONDS = 10.0
_LONG_COLUMNS = ("API", "MODEL", "LAYOUT")


def ps(as_json: JsonFlag = False) -> None:
    """List your running instances."""
    from tplocal.app.instance.client import running
    from tplocal.app.render.console import say
    from tplocal.core.units import format_seconds

    instances = running()
    if as_json:
        plan_fields = ("layout", "stages", "speeds", "context")
        fields = ("name", "pid", "model", *plan_fields, "api_url", "started_at", "pool", "pinned", "default")
        entries = [
            {name: getattr(each, name) for name in fields} | {"state": each.state if each.model else "silent"}
            for each in instances
        ]
        print(json.dumps(entries, indent=2))
        return
    if not instances:
        say("Nothing is running. Start a model with: tplocal serve MODEL")
        return
    pools = any(each.pool for each in instances)
    rows = [["NAME", "PID", "STATE", *(["POOL"] if pools else []), "UP", *_LONG_COLUMNS]]
    for each in instances:
        state, up = (each.state, format_seconds(time.time() - each.started_at)) if each.model else ("silent", "")
        roles = ",".join(role for role in ("pinned", "default") if getattr(each, role)) or "member"
        pool = [roles if each.pool else ""] if pools else []
        rows.append([each.name, str(each.pid), state, *pool, up, each.api_url, each.model, each.layout])
    print("\n".join(_listing(rows, shutil.get_terminal_size(fallback=(0, 0)).columns)))


def _listing(rows: list[list[str]], width: int) -> list[str]:
    """Where a line each would wrap, the long columns go below their instance. A pipe has a `width` of 0."""
    from tplocal.app.render.wording import columns

    table = columns(rows)
    if not width or max(map(len, table)) <= width:
        return table
    heading, *summaries = columns([row[: -len(_LONG_COLUMNS)] for row in rows])
    lines = [heading]
    for summary, row in zip(summaries, rows[1:], strict=True):
        lines.append(summary)
        for label, value in zip(_LONG_COLUMNS, row[-len(_LONG_COLUMNS) :], strict=True):
            indent = f"  {label:<8}"
            # An address or a path stays whole, so that it can be copied.
            lines += textwrap.wrap(
                printable(value),
                width,
                initial_indent=indent,
                subsequent_indent=" " * len(indent),
                break_long_words=False,
                break_on_hyphens=False,
            )
    return lines


def attach(name: InstanceArgument = None) -> None:
    """Open the terminal app on a running instance. Leaving it leaves the instance running."""
    from tplocal.app.instance.client import choose, require_answer
    from tplocal.app.tui.main import run_terminal_app
    from tplocal.core.settings import Settings

    instance = choose(name)
    require_answer(instance)
    run_terminal_app(Settings(), attach=instance.name)


def logs(
    name: InstanceArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the launch ends.")] = False,
) -> None:
    """Print the log of a running instance, or else of the last launch. It has a line for each request."""
    from tplocal.app.instance.logs import log_text
    from tplocal.app.render.console import say

    for text in log_text(name, follow=follow, tell=say):
        print(printable(text), end="", flush=True)


def stop(
    name: InstanceArgument = None,
    stop_all: Annotated[bool, typer.Option("--all", help="Stop every instance and pool of yours.")] = False,
) -> None:
    """Stop an instance or pool, and wait until its cards are free. A pool's model, by name, is unloaded."""
    from tplocal.app.instance import client

    if stop_all and name is not None:
        raise InputError("Give either a name or --all, not both.")
    if stop_all:
        _stop_all()
        return
    instances = client.choose_process(name)
    if instances[0].pool and instances[0].name == name:
        client.stop(instances[0])
        print(f"Unloaded {name}. Its next request loads it again. To stop the pool: tplocal stop {instances[0].pid}")
    else:
        _stop_process(instances)


def _stop_all() -> None:
    """One that does not answer spares none of the others."""
    from tplocal.app.instance.client import running
    from tplocal.app.render.console import print_failure, say

    instances = running()
    if not instances:
        say("Nothing is running.")
    exit_status = 0
    for pid in dict.fromkeys(each.pid for each in instances):
        try:
            _stop_process([each for each in instances if each.pid == pid])
        except TplocalError as error:
            if error.code != "unknown-instance":  # or it has ended by itself
                print_failure(error)
                exit_status = error.exit_status
    raise typer.Exit(exit_status)


def _stop_process(instances: "list[Status]") -> None:
    import psutil

    from tplocal.app.instance import client

    first = instances[0]
    for instance in [first] if first.pool else instances:
        client.stop(instance, whole_pool=True)
    # A headless launcher ends as well, and only then is its port free.
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(psutil.Error):
        launcher = psutil.Process(first.pid)
        while first.headless and launcher.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
    print(f"Stopped {', '.join(each.name for each in instances)}")

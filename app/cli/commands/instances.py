"""`ps`, `attach`, `logs` and `stop`: the running instances."""

import json
import time
from contextlib import suppress
from typing import Annotated

import typer

from tplocal.app.cli import completion
from tplocal.app.cli.options import JsonFlag
from tplocal.core.text.printable import printable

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


def ps(as_json: JsonFlag = False) -> None:
    """List your running instances."""
    from tplocal.app.instance.client import running
    from tplocal.app.render.console import say
    from tplocal.core.units import format_seconds

    instances = running()
    if as_json:
        fields = ("name", "pid", "model", "layout", "context", "api_url", "started_at")
        entries = [
            {name: getattr(each, name) for name in fields} | {"state": each.state if each.model else "silent"}
            for each in instances
        ]
        print(json.dumps(entries, indent=2))
        return
    if not instances:
        say("Nothing is running. Start a model with: tplocal serve MODEL")
        return
    rows = [["NAME", "PID", "STATE", "UP", "API", "MODEL", "LAYOUT"]]
    for each in instances:
        state, up = (each.state, format_seconds(time.time() - each.started_at)) if each.model else ("silent", "")
        rows.append([each.name, str(each.pid), state, up, each.api_url, each.model, each.layout])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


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


def stop(name: InstanceArgument = None) -> None:
    """Stop a running instance, and wait until its cards are free."""
    import psutil

    from tplocal.app.instance import client

    instance = client.choose(name)
    client.stop(instance)
    # A headless launcher ends as well, and only then is its port free.
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(psutil.Error):
        launcher = psutil.Process(instance.pid)
        while instance.headless and launcher.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
    print(f"Stopped {instance.name}")

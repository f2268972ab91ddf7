"""`connect`: start a coding agent against a running instance, or print a client's settings."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from tplocal.app.cli import completion
from tplocal.core.errors import InputError

if TYPE_CHECKING:
    from tplocal.app.instance.protocol import Status


def _complete_client(incomplete: str) -> list[str]:
    from tplocal.app.connect.agents import AGENTS
    from tplocal.app.connect.apps import APPS

    return [name for name in (*AGENTS, *APPS) if name.startswith(incomplete)]


def connect(
    client: Annotated[
        str,
        typer.Argument(
            metavar="CLIENT",
            help="claude, codex, opencode or aider. With --print, also open-webui, cline, continue or litellm.",
            autocompletion=_complete_client,
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENTS]", help="The client's own arguments.", show_default=False),
    ] = None,
    instance: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A name or pid from tplocal ps, if several run.", autocompletion=completion.instances
        ),
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the settings, and start nothing.")] = False,
) -> None:
    """Start a coding agent against a running instance."""
    from tplocal.app.connect.agents import AGENTS
    from tplocal.app.connect.apps import APPS
    from tplocal.app.connect.endpoint import find_endpoint

    if client in AGENTS:
        _connect_agent(client, arguments or [], instance, only_print=only_print)
    elif client not in APPS:
        raise InputError(f"No client is named {client}.", f"These are known: {', '.join([*AGENTS, *APPS])}")
    elif arguments or not only_print:
        raise InputError(f"tplocal cannot start {client}.", f"For its settings, run: tplocal connect {client} --print")
    else:
        print(APPS[client](find_endpoint(instance, _announce_wait)), end="")


def _connect_agent(name: str, arguments: list[str], instance: str | None, *, only_print: bool) -> None:
    from tplocal.app.connect.agents import AGENTS
    from tplocal.app.connect.endpoint import find_endpoint
    from tplocal.app.connect.starting import find_program, proxy_exemption, replace_process, shell_commands
    from tplocal.app.render.console import say

    agent = AGENTS[name]
    program = None if only_print else find_program(name, agent)  # before any wait for the model
    endpoint = find_endpoint(instance, _announce_wait)
    if endpoint.context < agent.min_context:
        say(f"Warning: A context of {endpoint.context:,} tokens leaves {agent.title} little room for a task.")
        say(f"  Launch with --context {agent.min_context // 1024}k or more.")
    invocation = agent.invocation(endpoint)
    invocation = replace(invocation, variables=invocation.variables | proxy_exemption(endpoint.host))
    if program:
        replace_process(program, invocation, arguments)
    print(shell_commands(name, invocation, arguments), end="")


def _announce_wait(status: "Status") -> None:
    from tplocal.app.render.console import say

    say(f"Waiting until {status.name} is ready.")

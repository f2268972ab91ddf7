"""Start an agent in place of this process, or write the shell commands that would."""

import os
import shlex
import shutil
import signal
from collections.abc import Sequence
from typing import NoReturn

from tplocal.app.connect.agents import Agent, Invocation
from tplocal.core.errors import InputError

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def find_program(name: str, agent: Agent) -> str:
    if program := shutil.which(name):
        return program
    message = f"{agent.title} is not installed: there is no {name} on your PATH."
    raise InputError(message, f"Install it with: {agent.install_command}", code="client-missing")


def proxy_exemption(host: str) -> dict[str, str]:
    """Clients send even loopback requests to a proxy, which cannot reach us and would see the key and the prompts."""
    if not any(name.lower() in _PROXY_VARIABLES for name in os.environ):
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt == "*":  # a wildcard only while it stands alone
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{host}" if exempt else host)


def shell_commands(name: str, invocation: Invocation, own_arguments: Sequence[str]) -> str:
    lines = [f"unset {' '.join(invocation.unset)}"] if invocation.unset else []
    lines += [f"export {variable}={shlex.quote(value)}" for variable, value in invocation.variables.items()]
    lines.append(" \\\n  ".join(map(shlex.quote, (name, *invocation.arguments, *own_arguments))))
    return "\n".join(lines) + "\n"


def replace_process(program: str, invocation: Invocation, own_arguments: Sequence[str]) -> NoReturn:
    """With exec, the terminal, the signals and the exit status are the agent's own."""
    inherited = {name: value for name, value in os.environ.items() if name not in invocation.unset}
    # Python ignores these, and an ignored signal stays ignored in the agent and in every command that it runs.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [program, *invocation.arguments, *own_arguments], inherited | invocation.variables)
    except OSError as error:
        raise InputError(f"{program} cannot be started: {error.strerror}.", "Install it again.") from None

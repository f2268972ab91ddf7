"""The process in which chat templates run: `python -m tplocal.core.text.template_worker FD`.

A template is a program, and one filter or method of it can take gigabytes or minutes. Jinja's sandbox keeps it from
Python; the kernel bounds its memory and its CPU time. So an honest template pays for no checks as it runs.
"""

import json
import resource
import signal
import socket
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, Literal, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from msgspec import Struct

from tplocal.core.protocol.channel import Channel, PeerGoneError
from tplocal.core.units import MIB, format_bytes

MAX_MEMORY_BYTES = 512 * MIB
MAX_OUTPUT_CHARS = 32 * MIB
_MAX_REASON_CHARS = 2000


class RenderJob(Struct):
    source: str
    # JSON from the standard library, which unlike MessagePack takes any integer and a lone surrogate.
    variables: str
    cpu_seconds: float


class RenderResult(Struct):
    # "refused": by `raise_exception`. "raised": any other exception. "exceeded": a limit, which ends the worker.
    outcome: Literal["rendered", "refused", "raised", "exceeded"]
    text: bytes  # the prompt or the reason, in UTF-8 with any lone surrogates
    cpu_seconds_left: float = 0.0


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Templates that are quadratic in the messages spend that time on reading flags in a namespace.

        A flag cannot lead to Python, so it skips the sandbox's checks, which cost several times the lookup.
        """
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) is bool:
                return value
        return super().getattr(obj, attribute)


class _RefusedError(Exception):
    """The template works, and has raised on purpose."""


def _refuse(message: object) -> NoReturn:
    raise _RefusedError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts the keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    """With the options and the helpers that transformers gives a template."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source, helpers)


def _render(job: RenderJob) -> RenderResult:
    try:
        variables = json.loads(job.variables)
        text = _compile(job.source).render(variables)
        if len(text) > MAX_OUTPUT_CHARS:
            return RenderResult("exceeded", f"it writes more than {MAX_OUTPUT_CHARS:,} characters".encode())
        return RenderResult("rendered", text.encode(errors="surrogatepass"))
    except MemoryError:
        return RenderResult("exceeded", f"its values are too large for {format_bytes(MAX_MEMORY_BYTES)}".encode())
    except Exception as error:  # a template is a program, and can raise anything
        reason = str(error)[:_MAX_REASON_CHARS].encode(errors="replace")
        return RenderResult("refused" if isinstance(error, _RefusedError) else "raised", reason)


def _lower_limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > value:
        resource.setrlimit(kind, (value, hard))


def main(fd: int) -> None:
    """Until the launcher closes the socket, or dies."""
    _lower_limit(resource.RLIMIT_AS, MAX_MEMORY_BYTES)
    # SIGPROF's default action ends the process, even inside one long call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    channel: Channel[RenderJob] = Channel(socket.socket(fileno=fd), RenderJob)
    with suppress(PeerGoneError):
        while True:
            job = channel.receive()
            signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
            result = _render(job)
            result.cpu_seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            channel.send(result)


if __name__ == "__main__":
    main(int(sys.argv[1]))

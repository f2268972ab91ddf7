"""`--detach`: the command waits until its server is ready, and then leaves it running."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tplocal.core.errors import InputError
from tplocal.core.launch.multinode.torchrun import under_torchrun

# What we print is made printable first, so it never holds this byte.
_READY = b"\0"


def detach() -> Callable[[], None]:
    """Forks, so call it before any thread starts. It returns only in the server, which calls the result when ready."""
    if under_torchrun():
        raise InputError("torchrun ends a launch whose command has returned.", "Leave out --detach.")
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        _wait_for_server(pid, reader)
    os.close(reader)
    os.setsid()
    # Neither the server nor its children may hold the caller's streams, or `$(tplocal ...)` would never return.
    _discard(0, 1)
    os.dup2(writer, 2)
    os.close(writer)

    def ready() -> None:
        with suppress(OSError):  # the command was killed
            os.write(2, _READY)
        _discard(2)

    return ready


def _discard(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for each in descriptors:
        os.dup2(null, each)
    os.close(null)


def _wait_for_server(pid: int, reader: int) -> NoReturn:
    """Passes its messages on. A failure's exit status becomes ours, and an interruption stops it."""
    try:
        while chunk := os.read(reader, 4096):
            text, ready, _ = chunk.partition(_READY)
            with suppress(OSError):
                os.write(2, text)
            if ready:
                print(f"It runs in the background. To end it: tplocal stop {pid}", file=sys.stderr)
                break
    except BaseException:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
        raise
    if chunk:
        sys.exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(status if status >= 0 else 128 - status)

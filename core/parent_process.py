"""What ties a child to its parent: its life, its name and its import path. Ranks import this before anything large."""

import ctypes
import os
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def end_with_parent(parent_pid: int, signum: int) -> None:
    """The kernel sends the signal when the thread that started this process ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signum))
    if os.getppid() != parent_pid:  # the parent died before the call, so no signal will come
        os._exit(1)


def name_process(name: str) -> None:
    """As `top` shows it, in at most 15 bytes. Only the main thread may call this."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def own_import_path() -> str:
    """A PYTHONPATH under which a child imports what this process does, but nothing from the current folder."""
    # The import system ignores entries that are not strings.
    return os.pathsep.join(entry for entry in sys.path if isinstance(entry, str) and entry not in ("", "."))

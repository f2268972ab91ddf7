"""What a launcher needs to outlive its ranks: a budget of restarts, a cause for any failure, and a flat heap."""

import ctypes
import errno
import gc
import time
import traceback

from tplocal.core.errors import InputError, MachineError, Problem, TplocalError

# Only torchrun can bring a host back.
_HOST_FAILURES = ("host-lost", "host-missing")

FIRST_DELAY_SECONDS = 1.0
MAX_DELAY_SECONDS = 60.0
# Ranks that served this long are not in a crash loop, so the back-off starts afresh.
STEADY_SECONDS = 600.0
_SHORTAGE_REMEDIES = {
    errno.EMFILE: "Raise ulimit -n, or LimitNOFILE in a service's unit.",
    errno.ENFILE: "Close other programs, or raise fs.file-max.",
    errno.EAGAIN: "Raise ulimit -u, or the container's --pids-limit.",
    errno.ENOMEM: "Close other programs, or raise the container's --memory.",
    errno.ENOSPC: "Make room on the disk.",
    errno.EDQUOT: "Make room on the disk.",
    errno.EROFS: "See why the disk is read-only: sudo dmesg",
}


class RestartBudget:
    """Exponential back-off. The limit is for the launcher's whole life, and a relaunch that fails counts too."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._delay_seconds = 0.0

    def next_delay(self, served_seconds: float) -> float | None:
        """Takes one restart, and returns the seconds to wait before it. None if there is none left."""
        if self.used >= self.limit:
            return None
        self.used += 1
        if served_seconds >= STEADY_SECONDS:
            self._delay_seconds = 0.0
        self._delay_seconds = max(FIRST_DELAY_SECONDS, min(2 * self._delay_seconds, MAX_DELAY_SECONDS))
        return self._delay_seconds


class Recovery:
    """Decides what a failure leads to, from what the launch was doing: the end, a restart, or more sleep."""

    def __init__(self, max_restarts: int) -> None:
        self.restarting = False  # from a crash until ranks are ready again
        self.budget = RestartBudget(max_restarts)
        self._asleep = False  # or waking
        self._ready_at: float | None = None  # of the present ranks

    def became_ready(self) -> None:
        self.restarting = False
        self._asleep = False
        self._ready_at = time.monotonic()

    def fell_asleep(self) -> None:
        self.restarting = False
        self._asleep = True
        self._ready_at = None

    def decide(self, failure: TplocalError) -> tuple[Problem, float | None]:
        """What to tell the user, and the back-off before a restart or None to stay asleep. Raises for the end."""
        first_launch = self._ready_at is None and not (self._asleep or self.restarting)
        if first_launch or failure.code in _HOST_FAILURES:
            raise failure
        if self._asleep:
            return Problem(failure.code, "warning", f"It stays asleep. {failure.message}", failure.remedy), None
        served_seconds = 0.0 if self._ready_at is None else time.monotonic() - self._ready_at
        delay = self.budget.next_delay(served_seconds)
        if delay is None:
            raise failure
        self.restarting = True
        self._ready_at = None
        message = f"{failure.message} Restart {self.budget.used} of {self.budget.limit} follows in {delay:g} s."
        return Problem("restart", "warning", message, failure.remedy), delay


def as_failure(error: BaseException) -> TplocalError:
    """An exhausted resource is the machine's fault, and anything else that is unexpected is ours."""
    # Whoever reads a file blames that file, also when no file at all can be opened.
    cause = error.__context__ if isinstance(error, InputError) else None
    if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
        error = cause
    if isinstance(error, TplocalError):
        return error
    if isinstance(error, OSError) and (remedy := _SHORTAGE_REMEDIES.get(error.errno or 0)):
        where = f" ({error.filename})" if error.filename else ""
        return MachineError(f"The launcher cannot go on: {error.strerror}{where}.", remedy, code="host-resource")
    return TplocalError(
        f"tplocal itself failed: {type(error).__name__}: {error}",
        "Please report this with the log.",
        code="internal",
        evidence="".join(traceback.format_exception(error)),
    )


def release_memory() -> None:
    """Free what earlier launches left: a tokenizer and a grammar's trie each, tens of MiB outside Python's heap.

    They hang on reference cycles, and the collector, which counts only Python's objects, sees no reason to run. glibc
    then keeps the freed pages in the arena of whichever thread built them, until it is asked to trim.
    """
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)

"""A launch's log on disk, written line by line so that it survives a machine that resets."""

import fcntl
import logging
import os
import tempfile
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

import platformdirs

from tplocal.core.events import Event, LogLine, Notice, Planned, RankProgress, StateChanged
from tplocal.core.text.printable import printable
from tplocal.core.units import MIB

MAX_FILE_BYTES = 4 * MIB
KEPT_LAUNCHES = 20


def _launch_logs() -> list[Path]:
    """Oldest first."""
    return sorted(platformdirs.user_log_path("tplocal").glob("launch-*.log"))


def latest_failure() -> list[str]:
    """The log of the latest launch that failed, if one is still kept."""
    for path in reversed(_launch_logs()):
        with suppress(OSError):
            if " launcher error: " in (text := path.read_text(errors="replace")):
                return text.splitlines()
    return []


def _remove_unless_live(log: Path) -> None:
    with suppress(OSError), log.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in log.parent.glob(f"{log.stem}.*"):
            path.unlink()


class _QuietHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not end a launch or print over the TUI."""


class LogFile:
    """Without a writable folder there is no file, and `path` is None."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._lock: IO[str] | None = None
        self._handler: logging.Handler = logging.NullHandler()
        with suppress(OSError):
            folder = platformdirs.user_log_path("tplocal", ensure_exists=True)
            for old in _launch_logs()[: 1 - KEPT_LAUNCHES]:
                _remove_unless_live(old)
            fd, name = tempfile.mkstemp(".log", time.strftime("launch-%Y%m%d-%H%M%S-"), folder)
            os.close(fd)
            # On a file of its own, because rotation renames the log.
            self._lock = Path(name).with_suffix(".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._handler = _QuietHandler(name, maxBytes=MAX_FILE_BYTES, backupCount=1, encoding="utf-8")
            self._handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            self.path = Path(name)

    def record(self, event: Event) -> None:
        match event:
            case LogLine(rank, level, text):
                self._write(f"rank {rank} {level}", text)
            case RankProgress(rank, pid, phase, done=0):
                self._write(f"rank {rank} info", f"{phase} (pid {pid})")
            case Planned(plan):
                self._write("launcher info", f"plan {plan.as_json()}")
            case Notice(problem):
                self._write(f"launcher {problem.severity}", f"{problem.message} {problem.remedy}")
            case StateChanged(state, None):
                self._write("launcher info", state)
            case StateChanged(_, failure) if failure:
                self._write("launcher error", f"{failure}\n{failure.evidence}")

    def _write(self, source: str, text: str) -> None:
        # Every line gets the prefix, so that outside text cannot pass for a line of ours.
        for line in printable(text).splitlines():
            self._handler.handle(logging.makeLogRecord({"msg": f"{source}: {line}"}))

    def close(self) -> None:
        with suppress(OSError):
            self._handler.close()
        if self._lock:
            with self._lock:
                Path(self._lock.name).unlink(missing_ok=True)

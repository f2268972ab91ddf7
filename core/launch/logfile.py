"""A launch's log on disk, written line by line so that it survives a machine that resets."""

import fcntl
import os
import tempfile
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO

import platformdirs

from tplocal.core.fs import regular_files
from tplocal.core.launch.events import (
    Event,
    LogLine,
    Notice,
    Planned,
    RankFacts,
    RankProgress,
    ReplicaChanged,
    RequestEnded,
    StateChanged,
)
from tplocal.core.text.printable import printable
from tplocal.core.units import MIB

MAX_FILE_BYTES = 4 * MIB
KEPT_LAUNCHES = 20
NAME_LINE = "launcher info: instance "


def launch_logs() -> list[Path]:
    """The log files on disk, oldest first."""
    return regular_files(platformdirs.user_log_path("tplocal"), "launch-*.log")


def latest_failure() -> list[str]:
    """The log of the latest launch that failed, if one is still kept."""
    for path in reversed(launch_logs()):
        with suppress(OSError):
            text = path.read_text("utf-8", errors="replace")
            if " launcher error: " in text:
                return text.splitlines()
    return []


def _remove_unless_live(log: Path) -> None:
    """A running launch holds an flock on its .lock file, which the kernel releases however the launch ends."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK  # or a FIFO of that name would wait for a reader
    with suppress(OSError), os.fdopen(os.open(log.with_suffix(".lock"), flags, 0o600), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in log.parent.glob(f"{log.stem}.*"):
            path.unlink()


def _now() -> str:
    return datetime.now().isoformat(" ", "milliseconds")


class LogFile:
    """Records events, and rotates once it is full. Without a writable folder there is no file, and `path` is None.

    `logging` would take a fifth of a millisecond for each line, which in a flood starves the terminal app.
    """

    def __init__(self) -> None:
        self.path: Path | None = None
        self._lock_file: IO[str] | None = None
        self._file: IO[bytes] | None = None
        self._size = 0
        self._name_line = b""  # opens each file after a rotation
        self._write_lock = threading.Lock()
        with suppress(OSError):
            folder = platformdirs.user_log_path("tplocal", ensure_exists=True)
            for old in launch_logs()[: 1 - KEPT_LAUNCHES]:
                _remove_unless_live(old)
            fd, name = tempfile.mkstemp(".log", time.strftime("launch-%Y%m%d-%H%M%S-"), folder)
            self._file = os.fdopen(fd, "wb", buffering=0)
            # The lock is on a file of its own, because rotation renames the log.
            self._lock_file = Path(name).with_suffix(".lock").open("w")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            self.path = Path(name)

    def name(self, instance: str) -> None:
        """Lets `tplocal logs NAME` find this launch once it has ended."""
        self._name_line = f"{_now()} {NAME_LINE}{instance}\n".encode()
        self._append(self._name_line)

    def record(self, event: Event) -> None:
        match event:
            case LogLine(rank, level, text):
                self._write(f"rank {rank} {level}", text)
            case RequestEnded():
                self._write(f"request {event.level}", event.describe())
            case RankProgress(rank, pid, phase, done=0):
                self._write(f"rank {rank} info", f"{phase} (pid {pid})")
            case RankFacts(rank):
                self._write(f"rank {rank} info", event.describe())
            case Planned(plan):
                self._write("launcher info", f"plan {plan.as_json()}")
            case Notice(problem):
                self._write(f"launcher {problem.severity}", f"{problem.message} {problem.remedy}")
            case ReplicaChanged(_, failure) if failure and failure.evidence:
                self._write("launcher error", failure.evidence)
            case StateChanged(state, None):
                self._write("launcher info", state)
            case StateChanged(_, failure) if failure:
                self._write("launcher error", f"{failure}\n{failure.evidence}")

    def _write(self, source: str, text: str) -> None:
        # Every line gets the prefix, so that outside text cannot pass for a line of ours.
        prefix = f"{_now()} {source}: "
        self._append("".join(f"{prefix}{line}\n" for line in printable(text).splitlines()).encode())

    def _append(self, data: bytes) -> None:
        # A full disk must not end a launch.
        with self._write_lock, suppress(OSError):
            if self._size + len(data) > MAX_FILE_BYTES:
                self._rotate()
            if self._file and self.path:
                self._size += self._file.write(data)
            elif self.path and self._size + len(data) <= MAX_FILE_BYTES:
                # The requests that a launch's end has cut off are reported after it.
                with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                    self._size += file.write(data)

    def _rotate(self) -> None:
        if not (self._file and self.path):
            return
        self.path.replace(f"{self.path}.1")
        self._file.close()
        self._file = None  # and stays so if the new file cannot be opened
        self._size = 0
        self._file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0)
        self._size = self._file.write(self._name_line)

    def close(self) -> None:
        with self._write_lock, suppress(OSError):
            file = self._file
            self._file = None
            if file:
                file.close()
        if self._lock_file:
            with suppress(OSError), self._lock_file:
                Path(self._lock_file.name).unlink(missing_ok=True)

"""Find a launch's log and read it, across its rotations."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from tplocal.app.instance import client
from tplocal.app.instance.protocol import LINES_PER_UPDATE, Status
from tplocal.core.errors import InputError
from tplocal.core.launch.events import NO_RANK
from tplocal.core.launch.logfile import NAME_LINE, launch_logs

_POLL_SECONDS = 0.2
_HEAD_BYTES = 64 * 1024  # an instance is named before its ranks start


def log_text(name: str | None, *, follow: bool, tell: Callable[[str], None]) -> Iterator[str]:
    """Whole lines, from the named or the only instance, or else from the last such launch."""
    try:
        instance = client.choose(name)
    except InputError as error:
        if error.code != "unknown-instance":
            raise
        path = _last_launch(name)
        if path is None:
            raise (error if name else InputError("No launch has left a log.", error.remedy)) from None
        tell(f"{f'{name} is not' if name else 'No instance is'} running. The last launch wrote {path}")
        return _from_file(path, follow=follow)
    # A suspended instance cannot say where its log is.
    path = Path(instance.log_path) if instance.log_path else None if instance.model else _last_launch(instance.name)
    if path and path.is_file():
        return _from_file(path, follow=follow)
    client.require_answer(instance)
    return _from_socket(instance, follow=follow)


def _last_launch(name: str | None) -> Path | None:
    written = []
    for path in launch_logs():
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode(errors="replace")
            # What follows the date and the time is ours, whatever the rest of the line holds.
            if head and (name is None or NAME_LINE + name in (line.split(" ", 2)[-1] for line in head.splitlines())):
                written.append((os.fstat(file.fileno()).st_mtime_ns, path))
    return max(written)[1] if written else None


def _is_live(log: Path) -> bool:
    try:
        with log.with_suffix(".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _from_file(path: Path, *, follow: bool) -> Iterator[str]:
    with ExitStack() as files:
        file = files.enter_context(path.open("rb"))
        with suppress(OSError), Path(f"{path}.1").open("rb") as older:
            if not os.path.sameopenfile(older.fileno(), file.fileno()):
                yield _whole_lines(older)
        while True:
            live = follow and _is_live(path)
            if follow:  # also for the requests that are reported just after a launch's end
                yield _whole_lines(file)
                time.sleep(_POLL_SECONDS)
            rotated = _was_rotated(path, file)
            yield _whole_lines(file)
            if rotated:
                files.close()
                file = files.enter_context(path.open("rb"))
            elif not live:
                return


def _was_rotated(path: Path, file: IO[bytes]) -> bool:
    with suppress(OSError):
        return not os.path.samestat(path.stat(), os.fstat(file.fileno()))
    return False


def _whole_lines(file: IO[bytes]) -> str:
    """A line that is still being written is left for the next call."""
    data = file.read()
    end = data.rfind(b"\n") + 1
    file.seek(end - len(data), os.SEEK_CUR)
    return data[:end].decode(errors="replace")


def _from_socket(instance: Status, *, follow: bool) -> Iterator[str]:
    """For an instance that has no log file, or is too old to name it. It keeps its latest lines in memory."""
    for update in client.watch(instance):
        for line in update.lines:
            source = "request" if line.rank == NO_RANK else f"rank {line.rank}"
            yield f"{source} {line.level}: {line.text}\n"
        if not follow and len(update.lines) < LINES_PER_UPDATE:
            return

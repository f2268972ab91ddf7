"""A rank on this node: a fresh interpreter in its own session, which is watched through /proc and waitid.

It is started with `subprocess`: forking breaks CUDA, and `multiprocessing` fails inside Textual and re-runs the
caller's script.
"""

import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from tplocal.core.hardware.host import Cgroups
from tplocal.core.launch.handle import RankHandle
from tplocal.core.protocol.channel import PeerGoneError
from tplocal.core.protocol.config import STACK_SIGNAL, AnyWorkerConfig

_DISCARD_SECONDS = 5.0
_SEND_BUFFER_BYTES = 1 << 22  # an image's features take tens of megabytes. The kernel may grant less


class Interpreter:
    """A process that waits for a rank's config. It is killed when the calling thread ends, which must outlive it."""

    def __init__(
        self, environment: Mapping[str, str], inherited_fds: Sequence[int] = (), *, spare: bool = False
    ) -> None:
        with ExitStack() as on_failure, ExitStack() as inherited:
            self.stack_fd = os.memfd_create("tplocal-stack")  # the rank's faulthandler writes here
            on_failure.callback(os.close, self.stack_fd)
            self.connection, theirs = socket.socketpair()
            on_failure.enter_context(self.connection)
            inherited.enter_context(theirs)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            fds = (theirs.fileno(), self.stack_fd)
            arguments = [str(os.getpid()), *map(str, fds), *(["spare"] if spare else [])]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tplocal.core.worker.main", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(*fds, *inherited_fds),
                env=environment,
                # Ctrl+C and Ctrl+Z are for the launcher alone.
                start_new_session=True,
            )
            on_failure.pop_all()
        assert self.process.stdout
        self.output = self.process.stdout

    def discard(self) -> None:
        """Ends one that never became a rank."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, on a network disk
            self.process.wait(_DISCARD_SECONDS)
        self.close()

    def close(self) -> None:
        self.connection.close()
        self.output.close()
        os.close(self.stack_fd)


class RankProcess(RankHandle):
    def __init__(
        self,
        worker_config: AnyWorkerConfig,
        environment: Mapping[str, str],
        inherited_fds: Sequence[int] = (),
        spare: Interpreter | None = None,
    ) -> None:
        """A `spare` already has that environment and those descriptors."""
        self._oom_kills_at_start = Cgroups().oom_kills()
        self._interpreter = interpreter = spare or Interpreter(environment, inherited_fds)
        self.process = interpreter.process
        super().__init__(worker_config.rank, self.process.pid, interpreter.output, interpreter.connection)

        # A frozen rank stops reading its socket. Only the writer thread then blocks, never a caller of `send`.
        self._outbox: queue.SimpleQueue[msgspec.Struct | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_loop, name=f"tplocal-rank-{self.rank}", daemon=True)
        self._writer.start()
        self.send(worker_config)

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put(message)

    def _write_loop(self) -> None:
        with suppress(PeerGoneError):
            while (message := self._outbox.get()) is not None:
                self.channel.send(message)

    def oom_kills_rose(self) -> bool | None:
        kills = Cgroups().oom_kills()
        if kills is None or self._oom_kills_at_start is None:
            return None
        return kills > self._oom_kills_at_start

    def frozen(self) -> bool:
        # The state follows the command's name, in parentheses: T for stopped, t for traced.
        return self._read_proc("stat").rpartition(")")[2].lstrip().startswith(("T", "t"))

    def request_stack(self) -> None:
        self.process.send_signal(STACK_SIGNAL)
        self.process.send_signal(signal.SIGCONT)  # a frozen rank must run to answer

    def stack(self) -> str:
        threads = os.pread(self._interpreter.stack_fd, 1 << 18, 0).decode(errors="replace").split("\n\n")
        main_thread = next((text for text in threads if "_run_module_as_main" in text), "")
        _heading, _, frames = main_thread.partition("\n")
        return frames.rstrip()

    def shared_segments(self) -> set[Path]:
        """NCCL's files in /dev/shm. It unlinks them once every peer has opened them, so an early exit leaks them."""
        mapped = re.findall(r" (/dev/shm/nccl-\w+)$", self._read_proc("maps"), re.M)
        # One that could not be filled was never mapped, and is known only from NCCL's complaint.
        failed = re.findall(
            r"(?:failed to extend|creating shared memory segment) (/dev/shm/nccl-\w+)", "\n".join(self.tail)
        )
        return set(map(Path, mapped + failed))

    def _read_proc(self, name: str) -> str:
        """A file of /proc/PID, or nothing if the rank is gone. Until it is reaped, its pid cannot be reused."""
        with suppress(OSError):
            if self.process.returncode is None:
                return Path(f"/proc/{self.process.pid}/{name}").read_text("utf-8", errors="replace")
        return ""

    def signal_group(self, signum: int) -> None:
        """Signal its process group, which includes any compiler that Triton started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signum)

    def exit_status(self) -> int | None:
        # Without reaping, which would free the group's id for reuse.
        try:
            result = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # the calling program ignores SIGCHLD
            return 0
        if result is None:
            return None
        return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status

    def wait(self, deadline: float) -> None:
        while self.exit_status() is None and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        """Reap the rank, which should have exited by now, and release its descriptors."""
        self.process.poll()
        self._outbox.put(None)
        with suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)
        self._writer.join()
        self._interpreter.close()

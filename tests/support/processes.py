"""The `tplocal` command as a child process, and what it leaves behind."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil

from support.quick import skip_if_quick

COMMAND = [sys.executable, "-P", "-m", "tplocal"]


def run_cli(*arguments, stdin="", env=None):
    command = [*COMMAND, *map(str, arguments)]
    environment = os.environ | {"COLUMNS": "100"} | (env or {})
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=200)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def ranks_of(launcher_pid):
    """The live ones, in the order in which they were started. A launcher has other children too."""
    return _interpreters_of(launcher_pid, spare=False)


def spares_of(launcher_pid):
    return _interpreters_of(launcher_pid, spare=True)


def _interpreters_of(launcher_pid, spare):
    """A spare that becomes a rank keeps its command line, and changes its name."""
    found = []
    for child in psutil.Process(launcher_pid).children():
        with suppress(psutil.NoSuchProcess):
            words = child.cmdline()
            if "tplocal.core.worker.main" in words and spare == ("spare" in words and child.name() != "tplocal-rank"):
                found.append((child.create_time(), child.pid, child))
    return [child for *_, child in sorted(found)]


class Launcher:
    """A headless launcher on a free port."""

    def __init__(self, *arguments, env=None, program=COMMAND):
        skip_if_quick()
        command = [*program, *map(str, arguments), "--port", "0"]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        self.output = ""
        self._ranks = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.output += line

    def wait_for(self, pattern):
        def found():
            ended = not self._reader.is_alive()
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found, 120)

    def ranks(self, count):
        """In the order of their ranks, which is the order in which they were started."""
        if not self._ranks:
            self.wait_for(rf"rank {count - 1}: starting")
            self._ranks = ranks_of(self.process.pid)
        return self._ranks

    def client(self, **options):
        return httpx.Client(base_url=self.wait_for(r"at (http://\S+)/v1")[1], timeout=100, trust_env=False, **options)

    def exit_status(self):
        status = self.process.wait(100)
        self._reader.join()
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.exit_status()
        self.process.stderr.close()

"""Kill or freeze a rank or the launcher in some phase, and check how the launch ends."""

import os
import random
import signal
import socket
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import httpx
import psutil

from support.injection import HANG, fault_environment
from support.processes import Launcher, alive, eventually

# What the launcher prints when a rank enters the phase, and how it names the phase in an error.
PHASES = {
    "starting": "starting",
    "checking": "checking its device",
    "connecting": "connecting to the other ranks",
    "loading": "loading weights",
    "warming up": "warming up",
    "ready": "serving",
    "generating": "serving",
}
KILL_SECONDS = 5
STALL_SECONDS = 8
# Collecting the stacks takes up to a second, and ending a rank that ignores SIGTERM another.
REPORT_SECONDS = 2.5


@dataclass(frozen=True)
class Case:
    victim: int | str
    action: str
    phase: str


def cases(seed, count):
    """Every combination comes up before any is repeated."""
    every = [Case(*each) for each in product((0, 1, "launcher"), ("kill", "freeze"), PHASES)]
    numbers = random.Random(seed)
    return [case for _ in range(count // len(every) + 1) for case in numbers.sample(every, len(every))][:count]


def _generate(client):
    with suppress(httpx.HTTPError):
        while client.post("/v1/completions", json={"prompt": "x", "max_tokens": 1000, "ignore_eos": True}).is_success:
            pass


def _hold(case):
    """The error must name the phase, so a rank stays in it however late the blow comes."""
    if case.victim == "launcher":
        return {"dwell": 0.25}
    return {"rank": case.victim, "phase": case.phase, "code": HANG} if PHASES[case.phase] != "serving" else {}


def run_case(folder, case, options=("--gpus", "cpu")):
    """The seconds until the cause was printed or, if the launcher was killed, until its ranks were gone."""
    segments = set(Path("/dev/shm").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        environment = fault_environment(**_hold(case)) | {"TMPDIR": scratch}
        with Launcher(
            "serve", folder, *options, "--tp", 2, "--stall-timeout", STALL_SECONDS, env=environment
        ) as launcher:
            ranks, own = launcher.ranks(2), psutil.Process(launcher.process.pid)
            port = next(each.laddr.port for each in own.net_connections() if each.status == psutil.CONN_LISTEN)
            if case.phase in ("ready", "generating"):
                client = launcher.client()
                if case.phase == "generating":
                    threading.Thread(target=_generate, args=(client,), daemon=True).start()
                    time.sleep(0.3)
            else:
                launcher.wait_for(f"rank {0 if case.victim == 'launcher' else case.victim}: {case.phase}")
            seconds = _strike(launcher, ranks, case)
            eventually(lambda: not any(map(alive, ranks)), KILL_SECONDS)
            assert "Traceback" not in launcher.output, launcher.output
        assert not list(Path(scratch).iterdir())
    assert set(Path("/dev/shm").iterdir()) <= segments
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0
    return seconds


def _strike(launcher, ranks, case):
    victim = launcher.process.pid if case.victim == "launcher" else ranks[case.victim].pid
    os.kill(victim, signal.SIGKILL if case.action == "kill" else signal.SIGSTOP)
    start = time.monotonic()
    if case.victim == "launcher":
        if case.action == "freeze":
            # A suspended launcher must blame nobody when it wakes.
            time.sleep(STALL_SECONDS + 1)
            os.kill(victim, signal.SIGCONT)
            with launcher.client() as client:
                assert client.post("/v1/completions", json={"prompt": "x", "max_tokens": 2}).is_success
            launcher.process.terminate()
            start = time.monotonic()
            assert launcher.exit_status() == 0, launcher.output
        eventually(lambda: not any(map(alive, ranks)))
        return time.monotonic() - start

    cause = launcher.wait_for(r"Error: (.*)")[1]
    seconds = time.monotonic() - start
    what = "was killed by SIGKILL" if case.action == "kill" else f"made no progress for {STALL_SECONDS} s"
    assert cause.startswith(f"Rank {case.victim} "), launcher.output
    assert f"{what} while {PHASES[case.phase]}" in cause, launcher.output
    assert launcher.exit_status() == 4
    return seconds

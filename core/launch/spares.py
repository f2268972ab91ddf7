"""Spares: interpreters that import torch ahead of a launch, touch no card, and wait to become its ranks."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

from tplocal.core.launch.process import Interpreter
from tplocal.core.protocol.channel import PeerGoneError
from tplocal.core.protocol.config import AnyWorkerConfig
from tplocal.core.protocol.descriptors import send_descriptors


class Setup(NamedTuple):
    """What must be right before the imports. A spare can become any rank that has the same, of any model."""

    environment: dict[str, str]
    cores: list[int]


class Spares:
    """Any thread may call this."""

    def __init__(self) -> None:
        self._waiting: dict[Interpreter, Setup] = {}
        self._lock = threading.Lock()
        # A rank dies with the thread that started it, and the launch that takes a spare is not the one that asked.
        self._parent = ThreadPoolExecutor(1, "tplocal-spares")

    def keep(self, setups: Sequence[Setup]) -> None:
        """From now on, one for each of these and no other. One that cannot be started only costs time."""
        missing = list(setups)
        with self._lock:
            for spare, setup in list(self._waiting.items()):
                if setup in missing and spare.process.poll() is None:
                    missing.remove(setup)
                else:
                    del self._waiting[spare]
                    spare.discard()
            with suppress(OSError, RuntimeError):  # the latter for want of a thread
                for setup in missing:
                    spare = self._parent.submit(Interpreter, setup.environment, spare=True).result()
                    self._waiting[spare] = setup
                    if setup.cores:  # memory lies on the node that first touches it
                        os.sched_setaffinity(spare.process.pid, setup.cores)

    def take(self, config: AnyWorkerConfig, environment: dict[str, str]) -> Interpreter | None:
        """One that has been sent the config's descriptors, and may still be importing."""
        wanted = Setup(environment, config.cores)
        with self._lock:
            for spare in [spare for spare, setup in self._waiting.items() if setup == wanted]:
                del self._waiting[spare]
                try:
                    send_descriptors(spare.connection, config)
                except PeerGoneError:
                    spare.discard()
                else:
                    return spare
        return None

    def held_bytes(self) -> int:
        """The RAM that ending them would free. Their libraries are in the page cache, which counts as free."""
        held = 0
        with self._lock:
            for spare in self._waiting:
                with suppress(psutil.Error, OSError):
                    memory = psutil.Process(spare.process.pid).memory_info()
                    held += memory.rss - memory.shared
        return held

    def close(self) -> None:
        """Only once the ranks that were spares have ended, since this would kill them."""
        self.keep([])
        self._parent.shutdown()

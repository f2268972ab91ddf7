"""The connection between two launchers. A pulled cable closes nothing, so each end keeps speaking."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from tplocal.core.errors import InputError, MachineError, RankError, TplocalError
from tplocal.core.hosts.protocol import Beat, Farewell
from tplocal.core.launch.channel import Channel, PeerGoneError

T = TypeVar("T")

SILENCE_SECONDS = 15
_BEAT_SECONDS = 1
_PARTING_SECONDS = 2.0
_KINDS: dict[int, type[TplocalError]] = {kind.exit_status: kind for kind in (InputError, MachineError)}


class Link(Generic[T]):
    def __init__(self, connection: socket.socket, incoming: Any, peer: str, take: Callable[[T], None]) -> None:
        """`take` gets each message, on a thread of the link's."""
        self.peer = peer
        self.silent_seconds = 0
        self.farewell: Farewell | None = None
        self.ended = threading.Event()  # by a farewell, or lost
        self._loss = "its launcher has ended, or the connection was cut"
        self._take = take
        self._channel: Channel[T | Beat | Farewell] = Channel(connection, incoming | Beat | Farewell)
        self._outbox: queue.SimpleQueue[msgspec.Struct] = queue.SimpleQueue()
        self._leaving = threading.Lock()
        self._reader = threading.Thread(target=self._read, name="tplocal-link-reader", daemon=True)
        threading.Thread(target=self._write, name="tplocal-link-writer", daemon=True).start()
        self._reader.start()

    def send(self, message: msgspec.Struct) -> None:
        """Never waits."""
        self._outbox.put(message)

    def lost(self) -> RankError:
        silence = f"nothing has come from it for {self.silent_seconds} s, so it or the network is down"
        return RankError(
            f"Contact with {self.peer} was lost: {silence if self.silent_seconds > _BEAT_SECONDS else self._loss}.",
            "See what it printed, check the network, and start every host again.",
            code="host-lost",
        )

    def failure(self, opening: str) -> TplocalError | None:
        """Why the link has ended, or None for a requested stop."""
        if not (said := self.farewell):
            return self.lost()
        kind = _KINDS.get(said.exit_status, RankError)
        return (
            kind(f"{opening} {said.message}", said.remedy, code=said.code, evidence=said.evidence)
            if said.message
            else None
        )

    def leave(self, failure: TplocalError | None) -> None:
        if not self._leaving.acquire(blocking=False):
            return
        said = failure and Farewell(
            failure.message, failure.remedy, failure.code, failure.evidence, failure.exit_status
        )
        self.send(said or Farewell())
        # Closing with unread data would reset the connection, and the farewell could be lost with it.
        self._reader.join(_PARTING_SECONDS)
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with suppress(PeerGoneError):
            while not self.ended.is_set():
                try:
                    self._channel.send(self._outbox.get(timeout=_BEAT_SECONDS))
                except queue.Empty:
                    self._channel.send(Beat())

    def _read(self) -> None:
        try:
            while not self.farewell and self.silent_seconds < SILENCE_SECONDS:
                self._read_some()
        except PeerGoneError:
            pass
        except msgspec.DecodeError as error:
            self._loss = f"it runs another version of tplocal ({error})"
        finally:
            self.ended.set()
            with suppress(OSError):
                self._channel.connection.shutdown(socket.SHUT_RDWR)

    def _read_some(self) -> None:
        """Silence is counted in waits, so that a time for which this end was suspended counts as one."""
        began = time.monotonic()
        messages = self._channel.receive_ready(_BEAT_SECONDS)
        waited_in_vain = not messages and time.monotonic() - began >= _BEAT_SECONDS
        self.silent_seconds = self.silent_seconds + 1 if waited_in_vain else 0
        for message in messages:
            if isinstance(message, Farewell):
                self.farewell = message
            elif not isinstance(message, Beat):
                self._take(message)

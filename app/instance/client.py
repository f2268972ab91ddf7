"""Find running instances, and ask them one thing."""

import difflib
import socket
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tplocal.app.instance import registry
from tplocal.app.instance.protocol import Describe, InstanceResponse, Status, Stop, Update, Watch
from tplocal.core.errors import InputError, MachineError, RankError
from tplocal.core.protocol.channel import Channel, PeerGoneError

_DESCRIBE_SECONDS = 3.0
# Freeing large cards can take 20 s.
_STOP_SECONDS = 30.0


def connect(name: str) -> socket.socket:
    if connection := registry.connect(name):
        return connection
    raise InputError(f"{name} is no longer running.", "See: tplocal ps", code="unknown-instance")


def _ask(connection: socket.socket, request: Describe | Stop, seconds: float) -> Status | None:
    with connection, suppress(PeerGoneError, msgspec.DecodeError):
        channel: Channel[InstanceResponse] = Channel(connection, InstanceResponse)
        connection.settimeout(seconds)
        channel.send(request)
        response = channel.receive()
        if isinstance(response, Update):
            return response.status
    return None


def running() -> list[Status]:
    """An instance that does not answer is listed with its name and pid alone, in the state `new`."""
    found = []
    for name in registry.registered_names():
        if connection := registry.connect(name):
            silent = Status(model="", name=name, pid=registry.peer(connection)[0])
            found.append(_ask(connection, Describe(), _DESCRIBE_SECONDS) or silent)
    return [each for each in found if not each.ended]


def running_if_any() -> list[Status]:
    """For a command that can do without them, also where the sockets' folder is unusable."""
    try:
        return running()
    except MachineError:
        return []


def choose(wanted: str | None, how: str = "Name one of them") -> Status:
    """By name or pid. Without either, the only one. A pool stands for its default, or else for its one loaded model."""
    members = choose_process(wanted, how)
    generators = [each for each in members if not each.embeds]
    defaults = [each for each in generators if each.default]
    loaded = [each for each in generators if each.may_have_ranks]
    for some in (members, defaults, generators, loaded):
        if len(some) == 1:
            return some[0]
    names = ", ".join(each.name for each in members)
    raise InputError(f"A pool of {len(members)} models is running.", f"{how}: {names}")


def choose_process(wanted: str | None, how: str = "Name one of them") -> list[Status]:
    """The instance of that name, or else all of one process: one alone, or the members of a pool."""
    instances = running()
    names = [each.name for each in instances]
    if not instances:
        raise InputError("No instance is running.", "Start one with: tplocal serve MODEL", code="unknown-instance")
    if wanted is None:
        if len(instances) > 1 and not all(each.pool and each.pid == instances[0].pid for each in instances):
            raise InputError(f"{len(instances)} instances are running.", f"{how}: {', '.join(names)}")
        return instances
    matches = [each for each in instances if each.name == wanted] or [
        each for each in instances if str(each.pid) == wanted
    ]
    if matches:
        return matches
    close = difflib.get_close_matches(wanted, names, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"These are running: {', '.join(names)}"
    raise InputError(f"No instance is named {wanted}.", remedy, code="unknown-instance")


def watch(instance: Status) -> Iterator[Update]:
    """Until the launch has ended, or the instance is gone."""
    with connect(instance.name) as connection, suppress(PeerGoneError, msgspec.DecodeError):
        connection.settimeout(None)
        channel: Channel[Update] = Channel(connection, Update)
        channel.send(Watch())
        while True:
            yield channel.receive()


def require_answer(instance: Status) -> None:
    if not instance.model:
        raise _silent(instance)


def stop(instance: Status, *, whole_pool: bool = False) -> None:
    """Returns once its ranks have ended."""
    require_answer(instance)
    answered = _ask(connect(instance.name), Stop(whole_pool), _STOP_SECONDS)
    if not answered and (still_there := registry.connect(instance.name)):
        still_there.close()
        raise _silent(instance)


def _silent(instance: Status) -> RankError:
    return RankError(
        f"{instance.name} does not answer.",
        f"If it was suspended, run: kill -CONT {instance.pid}. To end it with its ranks: kill -KILL {instance.pid}",
    )

"""A rank's entry point: `python -P -m tplocal.core.rank LAUNCHER_PID CONTROL_FD STACK_FD`."""

import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from tplocal.core.errors import TplocalError
from tplocal.core.launch.channel import Channel, PeerGoneError
from tplocal.core.launch.imports import reporting_imports
from tplocal.core.launch.parent import end_with_parent
from tplocal.core.messages import AnyAssignment, Assignment, Command, Crash, ForeignAssignment, Order, Progress


def _serve(assignment: AnyAssignment, launcher: Channel[Command]) -> NoReturn:
    if isinstance(assignment, Assignment) and assignment.cores:
        # First of all: later threads inherit this, and memory lies on the node that first touches it.
        with suppress(OSError):
            os.sched_setaffinity(0, assignment.cores)
    # Importing torch takes seconds and can fail, so it waits until a failure can be reported.
    gc.disable()  # the import makes a million objects that stay, and collections would visit them again and again
    with reporting_imports(lambda modules: launcher.send(Progress("starting", modules))):
        from tplocal.core.engine.engine import Engine
        from tplocal.core.engine.serving import Leader, follow

        if isinstance(assignment, ForeignAssignment):
            from tplocal.core.engine.foreign import ForeignEngine
    gc.freeze()
    gc.enable()

    def announce_ready() -> None:
        # A full collection over the model's many objects would pause decoding.
        gc.freeze()
        launcher.send(Progress("ready"))

    if isinstance(assignment, ForeignAssignment):
        leader = Leader(ForeignEngine(assignment, launcher.send), launcher, [])
        announce_ready()
        leader.run()

    peers: list[Channel[Order]] = [Channel(socket.socket(fileno=fd), Order) for fd in assignment.step_fds]
    engine = Engine(assignment, launcher.send)
    announce_ready()
    if assignment.rank == 0:
        Leader(engine, launcher, peers).run()
    follow(engine, launcher, peers[0])


def _crash(error: BaseException) -> Crash:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, TplocalError):
        return Crash(error.message, trace, error.code, error.remedy, error.fix)
    if isinstance(error, PeerGoneError):
        return Crash("Another rank went away.", trace, "peer-gone")
    return Crash(f"{type(error).__name__}: {error}", trace)


def main() -> NoReturn:
    launcher_pid, control_fd, stack_fd = map(int, sys.argv[1:])
    end_with_parent(launcher_pid, signal.SIGKILL)  # which reaches even a rank that is stopped or in native code
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, stack_fd)
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s", force=True)
    logging.getLogger("tplocal").setLevel(logging.INFO)
    connection = socket.socket(fileno=control_fd)
    launcher: Channel[Command] = Channel(connection, Command)
    try:
        # The launcher sends nothing more until this rank is ready, so the two readers cannot clash.
        _serve(Channel[AnyAssignment](connection, AnyAssignment).receive(), launcher)
    except BaseException as error:
        with suppress(PeerGoneError):
            launcher.send(_crash(error))
    # An orderly exit would wait for collectives that can no longer finish.
    os._exit(1)


if __name__ == "__main__":
    main()

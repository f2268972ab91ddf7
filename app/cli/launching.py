"""Launch from the command line: join the hosts that torchrun started, and serve the API until stopped."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing

from tplocal.app.cli.pool_options import PoolSettings
from tplocal.app.render.console import ProgressPrinter, say
from tplocal.core.errors import InputError, RankError, StoppedError
from tplocal.core.launch.events import Event, StateChanged
from tplocal.core.launch.multinode.torchrun import read_torchrun_env, under_torchrun
from tplocal.core.parent_process import end_with_parent
from tplocal.core.settings import Settings

# Long enough for a health check to see the 503 before the port closes.
_LINGER_SECONDS = 1.0


def run_headless(settings: Settings, name: str | None = None, on_ready: Callable[[], None] = lambda: None) -> None:
    """Serve until stopped. `name` is the instance's, as `tplocal ps` shows it."""
    # `chat` and `bench` import this module too, and need no server.
    from tplocal.app.instance.instance import Instance
    from tplocal.app.server.server import ApiServer
    from tplocal.app.service.systemd import notify_systemd

    join_torchrun_hosts(settings)
    printer = ProgressPrinter(rank_logs=True)

    def on_event(event: Event) -> None:
        printer(event)
        notify_systemd(event)

    # The port is taken first, so that a clash shows before minutes of loading and not after.
    with (
        ApiServer(settings) as server,
        closing(Instance(settings, name, on_event)) as instance,
        instance.session as session,
    ):
        server.serve(session)
        instance.monitor.set(api_url=f"{server.url}/v1", headless=True)
        instance.start()
        session.wait_until_ready()
        say(f"Serving {settings.served_name} at {server.url}/v1")
        on_ready()
        try:
            session.wait_until_ended()
        except RankError:
            time.sleep(_LINGER_SECONDS)
            raise


def run_pool(settings: PoolSettings, on_ready: Callable[[], None] = lambda: None) -> None:
    """Serve until stopped. No model's failure ends it."""
    from tplocal.app.instance.pool import PoolInstances
    from tplocal.app.server.server import ApiServer
    from tplocal.app.service.systemd import notify_systemd

    def printer(name: str) -> ProgressPrinter:
        return ProgressPrinter(rank_logs=True, name=name)

    if under_torchrun():
        raise InputError("Several profiles cannot be served across hosts.", "Start it without torchrun.")
    for cause in settings.left_out:
        say(f"Warning: {cause}")
    with (
        ApiServer(settings.server) as server,
        closing(PoolInstances(settings.members, settings.pinned, settings.default, printer)) as instances,
    ):
        server.serve(instances.pool)
        instances.start(f"{server.url}/v1")
        say(f"Serving {', '.join(settings.members)} at {server.url}/v1")
        say("Each model is loaded at its first request.")
        notify_systemd(StateChanged("ready"))
        on_ready()
        instances.stop_requested.wait()


def join_torchrun_hosts(settings: Settings) -> None:
    """Returns on the first host, or without torchrun. Any other host runs its ranks here, and then ends the command."""
    if not settings.interface:
        if under_torchrun():
            message = "torchrun has started several copies of tplocal, which may not use the network unasked."
            raise InputError(message, "To join them, give each --interface NAME. The network must be a trusted one.")
        return
    torchrun = read_torchrun_env()
    # torchrun starts us in a session of our own, which would outlive it.
    end_with_parent(os.getppid(), signal.SIGTERM)
    if not torchrun.node_rank:
        say(f"Waiting for the other hosts, on {settings.interface}.")
        return

    from tplocal.core.launch.multinode.worker_node import run_worker_node

    say(f"Joining the first host, as host {torchrun.node_rank} of 0 to {torchrun.num_nodes - 1}. It plans and serves.")
    run_worker_node(settings, settings.interface, torchrun, ProgressPrinter(rank_logs=True))
    say("The first host has stopped the launch.")
    raise StoppedError

"""The API's socket and thread. It outlives any one launch, so a restart keeps its port."""

import errno
import socket
import threading
from typing import Self

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tplocal.app.server.connections import HttpServer
from tplocal.app.server.gateway import Gateway
from tplocal.app.server.guard import Guard, cannot_listen, listening_address
from tplocal.app.server.request_log import RequestLog
from tplocal.app.server.routes import build_api
from tplocal.core.client.pool import ModelPool
from tplocal.core.client.session import Session
from tplocal.core.errors import InputError, change
from tplocal.core.launch.events import Event
from tplocal.core.settings import Settings

_DRAIN_SECONDS = 2


class ApiServer:
    def __init__(self, settings: Settings) -> None:
        self._gateway = Gateway(settings.max_queue)
        self._socket, loopback = _listen(settings)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        origins = settings.cors_origins
        own_host = settings.host if loopback else None
        guarded: ASGIApp = Guard(build_api(self._gateway), settings.api_key, own_host, origins)
        if origins:  # outside the guard, because a browser's preflight carries no key
            guarded = CORSMiddleware(guarded, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        self._server = HttpServer(RequestLog(guarded, self._report), self._socket, _DRAIN_SECONDS)
        self._thread = threading.Thread(target=self._server.run, name="tplocal-api", daemon=True)
        self._thread.start()

    def serve(self, served: Session | ModelPool) -> None:
        self._gateway.pool = served if isinstance(served, ModelPool) else ModelPool([served])

    def _report(self, event: Event) -> None:
        """For a request that went to no model."""
        pool = self._gateway.pool
        if pool.members:
            (pool.default or pool.members[0]).report(event)

    def close(self) -> None:
        self._server.stop()
        self._thread.join(_DRAIN_SECONDS + 1)
        self._gateway.threads.shutdown(wait=False, cancel_futures=True)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _listen(settings: Settings) -> tuple[socket.socket, bool]:
    """The listening socket, and whether it is on loopback."""
    family, address, loopback = listening_address(settings)
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise cannot_listen(settings, error) from None
        message = f"Port {settings.port} is already in use."
        remedy = "Choose another with --port; 0 takes any free one."
        raise InputError(message, remedy, code="port-in-use", fix=change(port=0)) from None
    # Accepted sockets inherit this. Without it, small stream chunks wait for acknowledgements.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, loopback

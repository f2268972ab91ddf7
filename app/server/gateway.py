"""The state that all routes share: the current session, the counts that admit a request, and the threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request

from tplocal.app.server.codex_turns import CodexTurns
from tplocal.app.server.errors import HttpError
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.session import Session
from tplocal.core.errors import StoppedError, TplocalError

# A long prompt takes seconds to encode, and must not keep a short one waiting for a thread.
_THREADS = 64


class Gateway:
    """Apart from `session`, only the event loop touches it."""

    def __init__(self, max_queue: int) -> None:
        self.session: Session | None = None
        self.max_queue = max_queue
        self.arriving = 0  # answers that hold a slot in the queue and are not submitted yet
        self.held_bytes = 0
        self.refused = 0
        self.codex_turns = CodexTurns()
        self.threads = ThreadPoolExecutor(_THREADS, "tplocal-request")
        self.watchers: set[asyncio.Task[object]] = set()  # the event loop keeps only weak references to tasks
        self._waking: tuple[Session, asyncio.Future[EngineClient]] | None = None

    def wake(self, session: Session) -> asyncio.Future[EngineClient]:
        """All who wait share one thread, so that a crowd leaves the others free."""
        if not self._waking or self._waking[0] is not session or self._waking[1].done():
            waking = asyncio.get_running_loop().run_in_executor(self.threads, session.wait_until_ready)
            # If all have left by the time that it fails, asyncio would log the error.
            waking.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            self._waking = session, waking
        return self._waking[1]

    def current(self) -> tuple[Session, EngineClient]:
        """A model that is ready, or asleep. In that case its client describes it, but takes no request."""
        try:
            if (session := self.session) is None:
                raise StoppedError
            return session, session.latest
        except TplocalError as error:
            raise unavailable(error) from None


def unavailable(error: TplocalError) -> HttpError:
    return HttpError(503, str(error), error.code)


def gateway(request: Request) -> Gateway:
    shared: Gateway = request.app.state.gateway
    return shared

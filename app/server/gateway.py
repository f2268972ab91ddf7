"""The state that all routes share: the served sessions, the counts that admit a request, and the threads."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request

from tplocal.app.server.codex_turns import CodexTurns
from tplocal.app.server.errors import HttpError
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.pool import ModelPool
from tplocal.core.client.session import Session
from tplocal.core.errors import StoppedError, TplocalError

# A long prompt takes seconds to encode, and must not keep a short one waiting for a thread.
_THREADS = 64
_MAX_QUOTED_CHARACTERS = 100


class Gateway:
    """Apart from `pool`, only the event loop touches it. A model that is served alone is a pool of one."""

    def __init__(self, max_queue: int) -> None:
        self.pool = ModelPool([])
        self.max_queue = max_queue
        self.arriving: Counter[Session] = Counter()  # answers that hold a slot in a queue and are not submitted yet
        self.held_bytes = 0
        self.refused = 0
        self.codex_turns = CodexTurns()
        self.threads = ThreadPoolExecutor(_THREADS, "tplocal-request")
        self.watchers: set[asyncio.Task[object]] = set()  # the event loop keeps only weak references to tasks
        self._waits: dict[Callable[[], object], asyncio.Future[object]] = {}

    @property
    def sessions(self) -> list[Session]:
        return self.pool.members

    def find(self, name: object) -> Session:
        """The one that answers a request for this `model`. It loads nothing."""
        pool = self.pool
        if not pool.members:
            raise unavailable(StoppedError())
        if session := (pool.named(name) if isinstance(name, str) else None) or pool.default:
            return session
        raise self.not_found(name)

    def not_found(self, name: object) -> HttpError:
        named = isinstance(name, str) and name
        cause = f"No model is named {str(name)[:_MAX_QUOTED_CHARACTERS]!r}" if named else "The request names no model"
        names = [served for each in self.sessions for served in each.settings.served_names]
        return HttpError(404, f"{cause}. Served here: {', '.join(names)}.", "model_not_found")

    def shared_wait(self, wait: Callable[[], object]) -> asyncio.Future[object]:
        """Runs a session's blocking method. All who wait share one thread, so that a crowd leaves the others free."""
        waiting = self._waits.get(wait)
        if waiting is None or waiting.done():
            waiting = asyncio.get_running_loop().run_in_executor(self.threads, wait)
            # If all have left by the time that it fails, asyncio would log the error.
            waiting.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            self._waits = {each: other for each, other in self._waits.items() if not other.done()} | {wait: waiting}
        return waiting


def describing_client(session: Session) -> EngineClient | None:
    """Of a model that is ready or asleep, or None if it has yet to be loaded. Otherwise, raises the 503."""
    try:
        return session.describing_client()
    except TplocalError as error:
        raise unavailable(error) from None


def unavailable(error: TplocalError) -> HttpError:
    return HttpError(503, str(error), error.code)


def gateway(request: Request) -> Gateway:
    shared: Gateway = request.app.state.gateway
    return shared

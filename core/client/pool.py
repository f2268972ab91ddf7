"""Several models that share one machine, each loaded when it is asked for."""

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.client.demand import Demand
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.pool_admission import Admission
from tplocal.core.client.restarts import as_failure
from tplocal.core.client.session import Session
from tplocal.core.errors import StoppedError, TplocalError
from tplocal.core.launch.events import EventHandler
from tplocal.core.settings import Settings

_UNWANTED = "unwanted"


class PoolMember(Session):
    """A session that begins asleep, takes its memory through `Admission`, and sleeps again after any failure."""

    def __init__(
        self,
        settings: Settings,
        listener: EventHandler | None = None,
        *,
        admission: Admission,
        pinned: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(settings, listener, **options)
        self.name = settings.served_name
        self.pinned = pinned
        self.loads = 0
        self.estimated = threading.Event()  # `plan` is set, or the reason against it is told
        self._admission = admission
        self._checkpoint: Checkpoint | None = None
        self._unloading = False
        self._unloaded = threading.Event()
        self._unloaded.set()
        if pinned:
            self._demand = Demand(None, self._changed)

    @property
    def eviction_order(self) -> tuple[bool, float]:
        busy = bool(self._demand.users or (self._client and self._client.working))
        return busy, self._demand.seen_at

    def drain(self, draining: bool) -> None:
        self._demand.draining = draining

    def keep_alive(self, seconds: float) -> None:
        if not self.pinned:
            super().keep_alive(seconds)

    def unload(self) -> None:
        """Cuts off its answers, and returns once its ranks have ended. The next request loads it again."""
        with self._changed:
            unloaded = self._unloaded
            self._unloading = not unloaded.is_set()
        unloaded.wait()

    def describing_client(self) -> EngineClient | None:
        never_ran = self._last_ready is None and self.state not in ("failed", "stopped")
        return None if never_ran else super().describing_client()

    def _launch(self) -> None:
        self._recovery.fell_asleep()
        self._enter("planning")
        try:
            self._checkpoint = self._resolve()
            self.plan = self._admission.estimate(partial(self._plan_on, self._checkpoint))
            self._enter("asleep")
        except StoppedError:
            raise
        except Exception as error:
            self._recover(as_failure(error))
        finally:
            self.estimated.set()
        self._rest(None)
        while True:
            self._rest(self._serve_or_recover(self._load))

    def _load(self) -> None:
        self._enter("planning")
        checkpoint = self._checkpoint or self._resolve()
        if checkpoint.needs_download:
            self._admission.estimate(partial(self._plan_on, checkpoint))  # what cannot run is not downloaded
        # After a failure it is resolved afresh, since the user may have mended or replaced the files.
        self._checkpoint = None
        checkpoint = self._fetch(checkpoint)
        self._enter("planning")
        try:
            planner = partial(self._plan_on, checkpoint)
            plan = self._admission.claim(self, planner, self._codecs.checked_for, self._check_still_wanted)
            self._checkpoint = checkpoint
            self._unloaded = threading.Event()
            self._serve(self._as_before(plan))
        finally:
            self._admission.released(self)
            with self._changed:
                self._unloading = False
                self._unloaded.set()

    def _check_still_wanted(self) -> None:
        self._check_not_stopped()
        if not (self._demand.users or self._recovery.restarting):
            raise TplocalError("Nobody waits for the model any more.", code=_UNWANTED)

    def _became_ready(self) -> None:
        self.loads += 1
        super()._became_ready()
        self._admission.launched(self)

    def _should_sleep(self, client: EngineClient) -> bool:
        return self._unloading or super()._should_sleep(client)

    def _recover(self, failure: TplocalError) -> float | None:
        if failure.code == _UNWANTED:
            with self._changed:
                self._demand.wake_requested.clear()
                self._enter("asleep")
            return None
        try:
            return super()._recover(failure)
        except TplocalError:  # a launch of its own would end here
            self._recovery.fell_asleep()
            return super()._recover(failure)


class ModelPool:
    """Finds a member by the name in a request."""

    def __init__(self, members: Sequence[Session], default: Session | None = None) -> None:
        self.members = list(members)
        self.default = members[0] if len(members) == 1 else default
        models = Counter(each.settings.model for each in members)
        self._by_name = {each.settings.model: each for each in members if models[each.settings.model] == 1}
        self._by_name |= {name: each for each in members for name in each.settings.served_names}

    def named(self, name: str) -> Session | None:
        """Ollama's clients add the tag `latest` to a name that has none."""
        return self._by_name.get(name) or self._by_name.get(name.removesuffix(":latest"))

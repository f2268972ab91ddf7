"""The replicas of a launch, each under a supervisor of its own, and what follows when one of them is lost."""

import dataclasses
import threading
import time
from collections.abc import Callable
from functools import partial

import msgspec

from tplocal.core.checkpoint.resolve import reopened
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.replicated_client import ReplicatedClient
from tplocal.core.client.restarts import RestartBudget, as_failure
from tplocal.core.errors import InputError, Problem, TplocalError
from tplocal.core.launch.cluster import Cluster
from tplocal.core.launch.events import (
    Event,
    EventHandler,
    LogLine,
    Notice,
    RankFacts,
    RankProgress,
    ReplicaChanged,
    StatsChanged,
)
from tplocal.core.launch.fallbacks import with_fallbacks
from tplocal.core.launch.supervisor import Supervisor
from tplocal.core.plan.plan import Plan

# The codes of notices that are news each time.
REPLICA_NOTICES = ("replica-lost", "replica-back")
_TICK_SECONDS = 0.2


class ReplicaSet:
    """To its session it is one `Supervisor`: ready when all replicas are, and failed when none is left."""

    def __init__(
        self,
        client: ReplicatedClient,
        emit: EventHandler,
        on_ready: Callable[[], None],
        stall_timeout: float | None,
        budget: RestartBudget,
    ) -> None:
        self._client = client
        self._count = len(client.plan.replicas)
        self._emit = emit
        self._on_ready = on_ready
        self._stall_timeout = stall_timeout
        self._budget = budget
        self._halt = threading.Event()
        self._lock = threading.Lock()  # guards the budget, and what follows
        self._all_were_ready = False
        self._ready_at: dict[int, float] = {}  # of those that serve
        self._restarting: set[int] = set()
        self._failure: TplocalError | None = None

    def run(self, cluster: Cluster, stop: threading.Event, should_sleep: Callable[[], bool]) -> None:
        """Return once stopped or put to sleep, or raise the failure that ends all. Either way no rank is left."""
        threads = []
        try:
            for replica in range(self._count):
                keep = partial(self._keep, replica, cluster.of_replica(replica))
                thread = threading.Thread(target=keep, name=f"tplocal-replica-{replica}", daemon=True)
                thread.start()
                threads.append(thread)
            while not (stop.wait(_TICK_SECONDS) or self._halt.is_set() or should_sleep()):
                pass
        finally:
            self._halt.set()
            for thread in threads:
                thread.join()
        if self._failure:
            raise self._failure

    def _keep(self, replica: int, cluster: Cluster) -> None:
        """One replica's thread, which its ranks do not outlive."""
        while not self._halt.is_set():
            plan = self._client.plan.replicas[replica]
            try:
                if replica in self._restarting:
                    _require_same_files(plan)
                with_fallbacks(plan, partial(self._supervise, replica, cluster), self._emit)
            except BaseException as error:  # a panic in a Rust library is not an Exception
                due_at = time.monotonic() + self._lose(replica, as_failure(error))
                while time.monotonic() < due_at and not self._halt.wait(_TICK_SECONDS):
                    cluster.check()  # its host cache still gives way when RAM runs short

    def _supervise(self, replica: int, cluster: Cluster, plan: Plan, on_ready: Callable[[], None]) -> None:
        def ready() -> None:
            on_ready()
            self._admit(replica, client)

        front = self._client
        emit = partial(self._relay, plan.first_rank)
        client = EngineClient(plan, front.codec, emit, front.metrics, front.defaults)
        try:
            Supervisor(plan, client, emit, ready, self._stall_timeout).run(cluster, self._halt, lambda: False)
        except BaseException as error:
            client.end(as_failure(error))
            raise

    def _relay(self, first_rank: int, event: Event) -> None:
        """Each replica's ranks count from 0, and those of the launch are numbered through."""
        match event:
            case StatsChanged():
                self._client.add_up_stats()
            case LogLine():
                self._emit(msgspec.structs.replace(event, rank=first_rank + event.rank))
            case RankProgress() | RankFacts():
                self._emit(dataclasses.replace(event, rank=first_rank + event.rank))
            case _:
                self._emit(event)

    def _admit(self, replica: int, client: EngineClient) -> None:
        with self._lock:
            if self._halt.is_set():
                return
            self._client.add(replica, client)
            self._ready_at[replica] = time.monotonic()
            if self._all_were_ready:
                self._restarting.discard(replica)
                self._emit(ReplicaChanged(replica))
                self._emit(Notice(Problem("replica-back", "info", f"Replica {replica} is back. {self._census()}")))
            elif len(self._ready_at) == self._count:
                self._all_were_ready = True
                self._on_ready()

    def _lose(self, replica: int, failure: TplocalError) -> float:
        """Returns the seconds until its restart, which are infinite if there is none."""
        with self._lock:
            self._client.remove(replica, failure)
            self._restarting.discard(replica)
            served_seconds = time.monotonic() - self._ready_at.pop(replica, time.monotonic())
            if self._halt.is_set():
                return float("inf")
            if not (self._all_were_ready and self._ready_at):
                # The session starts all of them again as one restart, in place of those under way.
                self._budget.used -= len(self._restarting)
                self._failure = failure
                self._halt.set()
                return float("inf")
            message = f"Replica {replica} is lost. {failure.message} {self._census()}"
            remedy = failure.remedy
            delay = self._budget.next_delay(served_seconds)
            if delay is not None:
                self._restarting.add(replica)
                message += f" Restart {self._budget.used} of {self._budget.limit} follows in {delay:g} s."
            elif not self._budget.limit:
                remedy = f"{remedy} With --restart N, a lost replica comes back by itself.".lstrip()
            self._emit(ReplicaChanged(replica, failure))
            self._emit(Notice(Problem("replica-lost", "warning", message, remedy)))
            return float("inf") if delay is None else delay

    def _census(self) -> str:
        return f"Replicas serving: {len(self._ready_at)} of {self._count}."


def _require_same_files(plan: Plan) -> None:
    """A replica comes back on its old plan, which says where in the files each tensor lies."""
    if reopened(plan.checkpoint).tensors != plan.checkpoint.tensors:
        raise InputError("The model's files have changed since the launch.", "Launch it again.", code="bad-checkpoint")

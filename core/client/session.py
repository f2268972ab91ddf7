"""One launch of one model, from settings to its end. Every front end and the Python API use this."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.client.codec_cache import CodecCache
from tplocal.core.client.demand import Demand
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.metrics import Metrics
from tplocal.core.client.replica_set import REPLICA_NOTICES, ReplicaSet
from tplocal.core.client.replicated_client import ReplicatedClient
from tplocal.core.client.request_defaults import RequestDefaults
from tplocal.core.client.restarts import Recovery, as_failure, release_memory
from tplocal.core.errors import InputError, MachineError, Problem, RankError, StoppedError, TplocalError
from tplocal.core.hardware.discovery import discover
from tplocal.core.hardware.machine import Machine
from tplocal.core.launch.cluster import Cluster
from tplocal.core.launch.events import (
    DownloadProgress,
    Event,
    EventHandler,
    Notice,
    Planned,
    RankFacts,
    State,
    StateChanged,
)
from tplocal.core.launch.fallbacks import as_plain_as, with_fallbacks
from tplocal.core.launch.logfile import LogFile
from tplocal.core.launch.supervisor import Supervisor
from tplocal.core.plan.plan import Plan
from tplocal.core.plan.planner import make_plan
from tplocal.core.protocol.reports import WorkerFacts
from tplocal.core.settings import Settings
from tplocal.core.text.codec import Codec
from tplocal.core.text.template import template_from_option

_POLL_SECONDS = 0.1
_REMEMBERED_NOTICES = 100


class Session:
    """The launch runs on a thread of its own, so any thread may start, wait for or stop it."""

    _RESTART_REMEDY = "Try again when /health answers 200."

    def __init__(
        self,
        settings: Settings,
        listener: EventHandler | None = None,
        *,
        random_weights: bool = False,
        machine: Callable[[], Machine] = discover,
        vet: Callable[[Plan], object] | None = None,
        make_room: Callable[[], None] | None = None,
    ) -> None:
        """`random_weights` lets a bare config run. `vet` may raise to refuse a plan before any download.

        `make_room` is called once the model is on disk and checked, to stop whatever holds the cards.
        """
        self._make_room = make_room
        self._vet = vet
        self._machine = machine
        self.settings = settings
        self.state: State = "new"
        self.failure: TplocalError | None = None
        self.plan: Plan | None = None  # of the latest launch
        self.rank_facts: dict[int, WorkerFacts] = {}  # of the latest launch
        self._listener = listener
        self._random_weights = random_weights
        self._log = LogFile()
        self._noticed: deque[Problem] = deque(maxlen=_REMEMBERED_NOTICES)
        self._cluster = Cluster(all_notified=not settings.interface)
        self._front_end_failure: TplocalError | None = None
        self._metrics = Metrics(settings.served_name)
        self._client: EngineClient | None = None
        self._last_ready: EngineClient | None = None
        self._cannot_wake: TplocalError | None = None
        self._recovery = Recovery(settings.restart)
        self._stop = threading.Event()
        self._cancel = threading.Event()  # ends the present download, back-off or ranks; a stop sets it too
        self._changed = threading.Condition()  # guards the state
        self._demand = Demand(settings.idle_timeout, self._changed)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tplocal-session", daemon=True)

    @property
    def log_path(self) -> Path | None:
        return self._log.path

    def describing_client(self) -> EngineClient | None:
        """As `engine_client`, but a model that is asleep or waking gives its last client, which only describes it.

        None is for a model that a request may load and that has never run.
        """
        if self.state in ("failed", "stopped"):
            raise self.failure or StoppedError()
        if self._recovery.restarting:
            message = "The ranks failed, and are being started again."
            raise RankError(message, self._RESTART_REMEDY, code="restarting")
        if not self._last_ready:
            raise _not_ready()
        return self._last_ready

    @property
    def engine_client(self) -> EngineClient:
        """Raises the reason if the model is not ready."""
        state = self.state
        client = self.describing_client()
        if client is None:
            raise _not_ready()
        if state == "asleep":
            raise InputError("The model was idle and is unloaded. The next request launches it again.", code="asleep")
        if state != "ready":
            raise _not_ready()
        return client

    def start(self) -> None:
        """Returns at once."""
        self._thread.start()

    def report(self, event: Event) -> None:
        """A front end's own event, such as the end of a request, goes where the launch's go."""
        self._emit(event)

    def log_as(self, instance: str) -> None:
        self._log.name(instance)

    def in_use(self) -> AbstractContextManager[None]:
        """Keeps the model from falling asleep. Once submitted, a request does that by itself."""
        return self._demand.held()

    @property
    def draining(self) -> bool:
        """Another model waits for its memory. A new request lets that happen before it enters `in_use`."""
        return self._demand.draining

    def wait_until_drained(self, gave_up: Callable[[], bool] = lambda: False) -> None:
        while self.draining and not gave_up():
            time.sleep(_POLL_SECONDS)

    def keep_alive(self, seconds: float) -> None:
        """Replaces the idle timeout, until the next sleep."""
        self._demand.timeout = seconds

    @property
    def sleeps_in(self) -> float | None:
        """Seconds, if nobody uses it meanwhile."""
        seconds = self._demand.seconds_left
        return seconds if self.state == "ready" and math.isfinite(seconds) else None

    def wait_until_ready(self, gave_up: Callable[[], bool] = lambda: False) -> EngineClient:
        """Wakes a model that is asleep, and waits out a restart."""
        with self.in_use():
            return self.wait_for_users(gave_up)

    def wait_for_users(self, gave_up: Callable[[], bool] = lambda: False) -> EngineClient:
        """As `wait_until_ready`, on behalf of those in `in_use`. Without any, it wakes nothing."""
        with self._changed:
            earlier_refusal = self._cannot_wake
            while self.state not in ("failed", "stopped") and not self._serving():
                if self._cannot_wake and self._cannot_wake is not earlier_refusal:
                    raise self._cannot_wake
                if gave_up():
                    raise StoppedError
                if self.state == "asleep" and self._demand.users:
                    self._demand.wake_requested.set()
                self._changed.wait(_POLL_SECONDS)
            return self.engine_client

    def _serving(self) -> bool:
        # The state lags behind a crash while the ranks are being ended.
        return self.state == "ready" and self._last_ready is not None and self._last_ready.healthy

    def wait_until_ended(self) -> None:
        self._ended.wait()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        """When this returns, no rank is left."""
        self._stop.set()
        self._cancel.set()
        with self._changed:
            # There are no ranks yet, and the thread may be waiting on the network, so it is left to notice by itself.
            if self.state in ("new", "planning", "downloading"):
                self._end()
        if threading.current_thread() is not self._thread:
            self._ended.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Stops, and tells any other hosts why."""
        failed = isinstance(error, Exception) and not isinstance(error, StoppedError)
        self._front_end_failure = error if failed and isinstance(error, TplocalError) else None
        self.stop()
        # After an exit status of 0, torchrun would wait five minutes for hosts that will never have one.
        if not (failed or self._cluster.all_notified):
            message = "tplocal has stopped here, but not every host has heard."
            remedy = "They will end by themselves."
            raise self.failure or RankError(message, remedy, code="host-lost")

    def _run(self) -> None:
        try:
            self._launch()
        except StoppedError:
            pass
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self.failure = as_failure(error)
        if self.failure and self.log_path and (self._client or self.failure.evidence):
            self.failure.log_path = str(self.log_path)
        self._end(self._fail_open_requests, self._log.close)

    def _end(self, *last_steps: Callable[[], None]) -> None:
        """A step that fails is logged, and skips neither the others nor the end that everybody waits for."""
        steps: list[Callable[[], None]] = [
            partial(self._cluster.close, self.failure or self._front_end_failure),
            partial(self._enter, "failed" if self.failure else "stopped"),
            *last_steps,
        ]
        for step in steps:
            try:
                step()
            except BaseException as error:
                self._log.record(Notice(Problem("clean-up", "warning", f"A step of the clean-up failed: {error!r}")))
        self._ended.set()

    def _fail_open_requests(self) -> None:
        if self._client:
            self._client.end(self.failure or StoppedError())
            self._client.codec.close()

    def _launch(self) -> None:
        self._enter("planning")
        if self.settings.interface:
            from tplocal.core.launch.multinode.head_node import form_cluster

            self._cluster = form_cluster(self.settings.interface, self._stop)
        checkpoint = self._resolve()
        codecs = self._codecs  # a template that cannot be read is told before any download
        plan: Plan | None = self._plan(checkpoint)
        if self._cluster.num_worker_nodes or checkpoint.needs_download:
            checkpoint = self._fetch(checkpoint)
            plan = None  # free memory has had time to change
        if self._make_room:
            codecs.checked_for(plan or self._plan(checkpoint))
            self._make_room()
            plan = None
        serve = partial(self._serve_first, checkpoint, plan)
        while True:
            back_off_seconds = self._serve_or_recover(serve)
            self._rest(back_off_seconds)
            serve = partial(self._serve_again, checkpoint)

    def _serve_first(self, checkpoint: Checkpoint, plan: Plan | None) -> None:
        self._serve(plan or self._plan(checkpoint))

    def _serve_again(self, checkpoint: Checkpoint) -> None:
        """Another program may have taken the memory meanwhile, or changed the files."""
        plan = self._plan(self._fetch(checkpoint))
        self._serve(self._as_before(plan))

    def _resolve(self) -> Checkpoint:
        settings = self.settings
        checkpoint = resolve(
            settings.model, settings.used_draft, revision=settings.revision, stop=self._cancel, notify=self._notify
        )
        # A drafter's weights are loaded with its target's, so they cannot be random on their own.
        if not self._random_weights or (checkpoint.tensors and checkpoint.separate_drafter):
            checkpoint.require_weights()
        return checkpoint

    @cached_property
    def _codecs(self) -> CodecCache:
        return CodecCache(self.settings.chat_template and template_from_option(self.settings.chat_template))

    def _plan(self, checkpoint: Checkpoint) -> Plan:
        return self._plan_on(checkpoint, self._cluster.with_worker_nodes(self._machine()))

    def _plan_on(self, checkpoint: Checkpoint, machine: Machine) -> Plan:
        plan = make_plan(checkpoint, machine, self.settings)
        if plan.obstacle:
            raise MachineError.from_problem(plan.obstacle)
        if self._vet:
            self._vet(plan)
        self._check_not_stopped()
        return plan

    def _as_before(self, plan: Plan) -> Plan:
        """Later ranks keep the host cache and the fallbacks of the earlier ones."""

        def as_before(replica: int, cluster: Cluster) -> Plan:
            own = cluster.host_store.keeping_size(plan.replicas[replica])
            return as_plain_as(own, self._last_ready.plan.replicas[replica]) if self._last_ready else own

        if not plan.several:
            return as_before(0, self._cluster)
        indices = range(len(plan.several))
        return plan.with_replicas([as_before(index, self._cluster.of_replica(index)) for index in indices])

    def _fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        return self._cluster.fetch(checkpoint, self._cancel, self._report_download, self._notify)

    def _report_download(self, done: int, total: int) -> None:
        if self.state != "downloading":
            self._enter("downloading")
        self._emit(DownloadProgress(done, total))

    def _serve_or_recover(self, serve: Callable[[], None]) -> float | None:
        """Runs one set of ranks. Returns the back-off before the next, or None for a sleep."""
        try:
            serve()
        except StoppedError:
            raise
        except Exception as error:
            return self._recover(as_failure(error))
        self._recovery.fell_asleep()
        return None

    def _rest(self, back_off_seconds: float | None) -> None:
        """Returns when the next set of ranks is due."""
        self._check_not_stopped()
        release_memory()
        deadline = time.monotonic() + (math.inf if back_off_seconds is None else back_off_seconds)
        while time.monotonic() < deadline and not self._cancel.is_set():
            self._cluster.check()
            if self._demand.wake_requested.wait(_POLL_SECONDS):
                break
        self._check_not_stopped()

    def _recover(self, failure: TplocalError) -> float | None:
        """Returns the back-off before a restart, or None to stay asleep. Raises if the failure ends the launch."""
        if self._client:
            self._client.end(failure)
        notice, back_off_seconds = self._recovery.decide(failure)
        self._cluster.check()
        self._log.record(StateChanged("failed", failure))  # for its evidence, which a notice lacks
        self._notify(notice)
        with self._changed:
            self._demand.wake_requested.clear()
            if back_off_seconds is None:
                self._cannot_wake = failure
            self._enter("asleep" if back_off_seconds is None else "starting")
        return back_off_seconds

    def _serve(self, plan: Plan) -> None:
        """Until the model is stopped or falls asleep."""
        codec = self._codecs.checked_for(plan)
        self.plan = plan
        self._emit(Planned(plan))
        for problem in plan.problems:
            self._notify(problem)
        self._enter("starting")
        if plan.several:  # each replica has its own fallbacks
            self._supervise(codec, plan, lambda: None)
        else:
            with_fallbacks(plan, partial(self._supervise, codec), self._emit)

    def _supervise(self, codec: Codec, plan: Plan, on_ready: Callable[[], None]) -> None:
        def ready() -> None:
            on_ready()
            self._last_ready = client
            self._became_ready()

        def falls_asleep() -> bool:
            with self._changed:
                if self._should_sleep(client):
                    self._demand.wake_requested.clear()
                    self._enter("asleep")
                return self.state == "asleep"

        self._check_not_stopped()
        defaults = RequestDefaults(self.settings.sampling_defaults, self.settings.reasoning_effort)
        client: EngineClient
        supervisor: Supervisor | ReplicaSet
        if plan.several:
            client = ReplicatedClient(plan, codec, self._emit, self._metrics, defaults, self._last_ready)
            supervisor = ReplicaSet(client, self._emit, ready, self.settings.stall_timeout, self._recovery.budget)
        else:
            client = EngineClient(plan, codec, self._emit, self._metrics, defaults)
            supervisor = Supervisor(plan, client, self._emit, ready, self.settings.stall_timeout)
        self._client = client
        supervisor.run(self._cluster, self._cancel, falls_asleep)
        client.end(self._why_cut_off())

    def _why_cut_off(self) -> TplocalError:
        """What the requests are told that outlast their ranks."""
        return StoppedError()

    def _became_ready(self) -> None:
        self._demand.renew()
        self._recovery.became_ready()
        self._enter("ready")

    def _should_sleep(self, client: EngineClient) -> bool:
        return self.state == "ready" and self._demand.lapsed(working=client.working)

    def _check_not_stopped(self) -> None:
        if self._stop.is_set():
            raise StoppedError

    def _enter(self, state: State) -> None:
        with self._changed:
            self._changed.notify_all()
            if self.state not in (state, "stopped"):
                self.state = state
                if state == "asleep":
                    self._demand.reset_timeout()
                self._emit(StateChanged(state, self.failure))

    def _notify(self, problem: Problem) -> None:
        self._emit(Notice(problem))

    def _emit(self, event: Event) -> None:
        if isinstance(event, Notice) and event.problem.code not in REPLICA_NOTICES:
            if event.problem in self._noticed:  # every rank may find the same thing
                return
            self._noticed.append(event.problem)
        elif isinstance(event, RankFacts):
            self.rank_facts[event.rank] = event.facts
        self._log.record(event)
        if self._listener:
            self._listener(event)


def _not_ready() -> InputError:
    return InputError("The model is still starting.", "Try again when /health answers 200.", code="not-ready")

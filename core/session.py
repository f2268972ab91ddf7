"""One launch of one model, from settings to its end. Every front end and the Python API use this."""

import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.resolve import reopened, resolve
from tplocal.core.dispatch import Dispatcher
from tplocal.core.errors import InputError, MachineError, Problem, StoppedError, TplocalError
from tplocal.core.events import DownloadProgress, Event, Listener, Notice, Planned, State, StateChanged
from tplocal.core.hardware.discovery import discover
from tplocal.core.hardware.machine import Machine
from tplocal.core.launch.fallbacks import with_fallbacks
from tplocal.core.launch.logfile import LogFile
from tplocal.core.launch.supervisor import Supervisor
from tplocal.core.plan.plan import Plan
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import Settings
from tplocal.core.text.codec import Codec, given_template


class Session:
    """The launch runs on a thread of its own, so any thread may start, wait for or stop it."""

    def __init__(
        self,
        settings: Settings,
        listener: Listener | None = None,
        *,
        random_weights: bool = False,
        machine: Callable[[], Machine] = discover,
        vet: Callable[[Plan], object] | None = None,
    ) -> None:
        """`random_weights` lets a bare config run. `vet` may raise to refuse a plan before any download."""
        self._vet = vet
        self._machine = machine
        self.settings = settings
        self.state: State = "new"
        self.failure: TplocalError | None = None
        self._listener = listener
        self._random_weights = random_weights
        self._log = LogFile()
        self._noticed: set[Problem] = set()
        self._dispatcher: Dispatcher | None = None
        self._stop = threading.Event()
        self._state_lock = threading.RLock()
        self._settled = threading.Event()  # ready, or ended
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tplocal-session", daemon=True)

    @property
    def log_path(self) -> Path | None:
        return self._log.path

    @property
    def requests(self) -> Dispatcher:
        """Raises the reason if the model is not ready."""
        if self.state == "ready" and self._dispatcher:
            return self._dispatcher
        if self.state in ("failed", "stopped"):
            raise self.failure or StoppedError()
        raise InputError("The model is still starting.", "Try again when /health answers 200.", code="not-ready")

    def start(self) -> None:
        """Returns at once."""
        self._thread.start()

    def wait_until_ready(self) -> Dispatcher:
        self._settled.wait()
        return self.requests

    def wait_until_ended(self) -> None:
        self._ended.wait()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        """When this returns, no rank is left."""
        self._stop.set()
        with self._state_lock:
            # There are no ranks yet, and the thread may be waiting on the network, so it is left to notice by itself.
            if self.state in ("new", "planning", "downloading"):
                self._enter("stopped")
                self._settled.set()
                self._ended.set()
        if threading.current_thread() is not self._thread:
            self._ended.wait()

    def _run(self) -> None:
        try:
            self._launch()
        except StoppedError:
            pass
        except TplocalError as error:
            self.failure = error
        except Exception as error:
            self.failure = TplocalError(
                f"tplocal itself failed: {type(error).__name__}: {error}",
                "Please report this with the log.",
                code="internal",
                evidence=traceback.format_exc(),
            )
        if self.failure and self.log_path and (self._dispatcher or self.failure.evidence):
            self.failure.log_path = str(self.log_path)
        try:
            self._enter("failed" if self.failure else "stopped")
        finally:
            if self._dispatcher:
                self._dispatcher.end(self.failure or StoppedError())
            self._log.close()
            self._settled.set()
            self._ended.set()

    def _launch(self) -> None:
        self._enter("planning")
        checkpoint = resolve(self.settings.model, self.settings.used_draft)
        for each in checkpoint.with_draft:
            if each.tensors is None and not self._random_weights:
                raise InputError(
                    f"{each.folder} has a config but no weights.",
                    "Download the weights into it, or give the model's hub id.",
                    code="bad-checkpoint",
                )
        template = self.settings.chat_template and given_template(self.settings.chat_template)
        plan = self._plan(checkpoint)
        if incomplete := [each for each in checkpoint.with_draft if each.downloads]:
            self._download(incomplete)
            checkpoint = reopened(checkpoint)
            plan = self._plan(checkpoint)  # free memory has had time to change
        codec = Codec(checkpoint, template, plan.layout.context)
        if checkpoint.draft:
            codec.check_draft(checkpoint.draft)
        self._emit(Planned(plan))
        for problem in plan.problems:
            self._emit(Notice(problem))

        self._enter("starting")
        with_fallbacks(plan, partial(self._supervise, codec), self._emit)

    def _supervise(self, codec: Codec, plan: Plan, on_ready: Callable[[], None]) -> None:
        def ready() -> None:
            on_ready()
            self._enter("ready")
            self._settled.set()

        self._check_not_stopped()
        self._dispatcher = Dispatcher(plan, codec, self._emit)
        Supervisor(plan, self._dispatcher, self._emit, ready, self.settings.stall_timeout).run(self._stop)

    def _plan(self, checkpoint: Checkpoint) -> Plan:
        plan = make_plan(checkpoint, self._machine(), self.settings)
        if plan.obstacle:
            raise MachineError.from_problem(plan.obstacle)
        if self._vet:
            self._vet(plan)
        self._check_not_stopped()
        return plan

    def _download(self, checkpoints: list[Checkpoint]) -> None:
        from tplocal.core.checkpoint.download import download

        self._enter("downloading")
        sizes = [sum(file.size for file in each.downloads) for each in checkpoints]

        def report(earlier: int, done: int, total: int) -> None:
            self._emit(DownloadProgress(earlier + done, sum(sizes)))

        for place, each in enumerate(checkpoints):
            download(each.name, each.downloads, self._stop, partial(report, sum(sizes[:place])))

    def _check_not_stopped(self) -> None:
        if self._stop.is_set():
            raise StoppedError

    def _enter(self, state: State) -> None:
        with self._state_lock:
            if self.state != "stopped":
                self.state = state
                self._emit(StateChanged(state, self.failure))

    def _emit(self, event: Event) -> None:
        if isinstance(event, Notice):
            if event.problem in self._noticed:  # every rank may find the same thing
                return
            self._noticed.add(event.problem)
        self._log.record(event)
        if self._listener:
            self._listener(event)

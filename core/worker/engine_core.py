"""The loops that ranks run once they are ready. An idle rank sleeps on its socket, never in a collective."""

import dataclasses
import time
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import torch
from msgspec.structs import replace
from torch import Tensor

from tplocal.core.protocol.channel import Channel
from tplocal.core.protocol.host_cache import HostTransfer, SetHostIndex
from tplocal.core.protocol.reports import EngineOutputs, Measured, RequestOutput, SampledToken
from tplocal.core.protocol.requests import (
    Abort,
    EngineCommand,
    EvictPrefixes,
    GrammarBitmask,
    Measure,
    Request,
    TokenizerSize,
)
from tplocal.core.protocol.steps import SchedulerOutput, WorkerCommand
from tplocal.core.scheduler.scheduler import ScheduledBatch, Scheduler
from tplocal.core.scheduler.sequence import Sequence
from tplocal.core.worker.interface import BaseWorker
from tplocal.core.worker.sampler import PendingLogprobs, SamplingRow
from tplocal.core.worker.step_tracker import StepTimer, StepTracker

# The launcher usually knows within this time what a grammar allows next. A slower one sits out a step.
_GRAMMAR_SECONDS = 0.003


def generation_loop(
    worker: BaseWorker, launcher: Channel[EngineCommand], *, rank: int, peers: list[Channel[WorkerCommand]]
) -> NoReturn:
    if rank == 0:
        EngineCore(worker, launcher, peers).run()
    worker_loop(worker, launcher, peers[0])


def worker_loop(worker: BaseWorker, launcher: Channel[EngineCommand], engine_core: Channel[WorkerCommand]) -> NoReturn:
    """Every rank but 0."""
    steps = StepTracker(worker.communicator.device)
    steps.report_from_now_on(launcher.send)
    while True:
        command = engine_core.receive()
        if isinstance(command, Measure):
            launcher.send(Measured(worker.measure(command)))
        elif isinstance(command, HostTransfer):
            worker.transfer(command)
        else:
            steps.start_step()
            worker.runner.execute_model(command)
            worker.runner.broadcast_sampled(command, None)
            steps.end_step(worker.communicator.record_event())


@dataclass
class _InFlight:
    """A step on its way through the device. Its host tensors are valid once `done` has passed."""

    batch: ScheduledBatch
    draft_token_ids: list[int]
    token_ids: Tensor | None = None
    logprobs: dict[int, PendingLogprobs] = field(default_factory=dict)  # by row of the logits
    # Each for a sequence's prompt, from a position on.
    prompt_logprobs: list[tuple[Sequence, int, PendingLogprobs]] = field(default_factory=list)
    done: torch.cuda.Event | None = None
    timer: StepTimer | None = None


class EngineCore:
    """Rank 0, the driver: it schedules, sends each step to the other ranks, runs its own shard, and samples."""

    def __init__(
        self, worker: BaseWorker, launcher: Channel[EngineCommand], other_ranks: list[Channel[WorkerCommand]]
    ) -> None:
        self._worker = worker
        self._launcher = launcher
        self._other_ranks = other_ranks
        self._scheduler = Scheduler(worker.scheduler_config)
        self._steps = StepTracker(worker.communicator.device)
        self._in_flight: _InFlight | None = None
        self._deferred: EngineOutputs | None = None

    def run(self) -> NoReturn:
        self._steps.report_from_now_on(self._launcher.send)
        while True:
            self._handle(self._launcher.receive())
            self.handle_commands()
            while self.step():
                self.handle_commands()

    def step(self) -> bool:
        """Schedule, run, record. False if there was nothing to do."""
        self._transfer(self._scheduler.take_stores())
        batch = self._scheduler.schedule()
        started = self._run(batch) if batch else None
        self._flush_deferred_outputs()
        to_record = self._next_to_record(started)
        outputs = self._record(to_record) if to_record else []
        if to_record or not started:  # with nothing left to do, the launcher still learns the scheduler's state
            self._publish(outputs, verified=bool(to_record and to_record.draft_token_ids))
        return bool(started or to_record)

    def handle_commands(self, timeout_seconds: float = 0) -> None:
        for command in self._launcher.receive_ready(timeout_seconds):
            self._handle(command)

    def _handle(self, command: EngineCommand) -> None:
        match command:
            case Request():
                self._scheduler.add_request(command)
            case GrammarBitmask(request_id, bitmask):
                self._scheduler.set_grammar_bitmask(request_id, bitmask)
            case Abort(request_id):
                self._scheduler.abort_request(request_id)
            case TokenizerSize(num_tokens):
                self._worker.sampler.tokenizer_size = num_tokens
            case SetHostIndex(entries):
                self._scheduler.set_host_index(entries)
            case EvictPrefixes():
                self._scheduler.evict_prefixes()
            case Measure():
                self._broadcast(command)
                self._launcher.send(Measured(self._worker.measure(command)))

    def _broadcast(self, command: WorkerCommand) -> None:
        for rank in self._other_ranks:
            rank.send(command)

    def _transfer(self, command: HostTransfer | None) -> None:
        if command:
            self._broadcast(command)
            self._worker.transfer(command)

    def _run(self, batch: ScheduledBatch) -> _InFlight:
        """Propose, forward, sample. On a GPU this only queues the work."""
        worker = self._worker
        self._steps.start_step()
        self._transfer(batch.loads)
        step = batch.scheduler_output
        if batch.num_draft_tokens:
            step = step.with_draft_tokens(worker.proposer.propose(step, batch.sampling_seqs[0], batch.num_draft_tokens))
        self._broadcast(step)
        for sequence in batch.admitted:
            if sequence.request.sampling_params.penalised:
                worker.sampler.reset_slot(sequence.slot, sequence.token_ids, len(sequence.request.prompt))

        in_flight = _InFlight(batch, step.draft_token_ids)
        in_flight.timer = StepTimer(worker.communicator.device) if batch.timed else None
        logits = worker.runner.execute_model(step, partial(self._queue_prompt_logprobs, in_flight))
        token_ids = None if logits is None else self._sample(in_flight, step, logits)
        del logits  # before a draft model needs the memory
        in_flight.done = worker.communicator.record_event()
        self._steps.end_step(in_flight.done)
        if not step.draft_token_ids:
            worker.proposer.observe(step, token_ids)
        if in_flight.timer:
            in_flight.timer.mark()
        return in_flight

    def _sample(self, in_flight: _InFlight, step: SchedulerOutput, logits: Tensor) -> Tensor:
        sampler = self._worker.sampler
        rows = list(map(SamplingRow.of, in_flight.batch.sampling_seqs, in_flight.batch.grammar_bitmasks))
        for index in range(len(step.draft_token_ids)):
            rows.append(dataclasses.replace(rows[0], position=rows[0].position + 1 + index))
        token_ids = sampler.sample(logits, rows, step.draft_token_ids)
        self._worker.runner.broadcast_sampled(step, token_ids)
        for index, row in enumerate(rows):
            if (top_k := row.sampling_params.logprobs) is not None:
                in_flight.logprobs[index] = PendingLogprobs(
                    logits[index, None], token_ids[index, None], top_k, sampler.copier
                )
        in_flight.token_ids = sampler.copier.to_host(token_ids)
        return token_ids

    def _queue_prompt_logprobs(self, in_flight: _InFlight, slot: int, position: int, logits: Tensor) -> None:
        copier = self._worker.sampler.copier
        sequence = in_flight.batch.by_slot[slot]
        next_token_ids = copier.to_device(sequence.token_ids[position + 1 : position + 1 + len(logits)])
        pending = PendingLogprobs(logits, next_token_ids, sequence.request.sampling_params.prompt_logprobs or 0, copier)
        in_flight.prompt_logprobs.append((sequence, position, pending))

    def _next_to_record(self, started: _InFlight | None) -> _InFlight | None:
        """Async scheduling: the device gets its next step before the last is read back, and so never idles."""
        if not self._worker.async_scheduling:
            return started
        previous = self._in_flight
        self._in_flight = started
        return previous

    def _record(self, finished: _InFlight) -> list[RequestOutput]:
        sampled = self._read_back(finished)
        seconds = finished.timer.seconds() if finished.timer else 0
        return self._scheduler.record(finished.batch, sampled, finished.draft_token_ids, seconds)

    def _publish(self, outputs: list[RequestOutput], *, verified: bool) -> None:
        stats = replace(self._scheduler.stats(), cuda_graph_replays=self._worker.runner.num_graph_replays)
        # After a verification the device is idle, because its next step depends on the result. That step goes first.
        if verified and self._worker.async_scheduling:
            self._deferred = EngineOutputs(outputs, stats)
            return
        self._launcher.send(EngineOutputs(outputs, stats))
        self._wait_for_grammars([output.id for output in outputs])

    def _flush_deferred_outputs(self) -> None:
        if self._deferred:
            self._launcher.send(self._deferred)
            self._deferred = None

    def _wait_for_grammars(self, request_ids: list[int]) -> None:
        deadline = time.monotonic() + _GRAMMAR_SECONDS
        while any(map(self._scheduler.awaits_grammar, request_ids)) and (left := deadline - time.monotonic()) > 0:
            self.handle_commands(left)

    def _read_back(self, finished: _InFlight) -> list[SampledToken]:
        self._worker.communicator.synchronize(finished.done)
        token_ids = [] if finished.token_ids is None else finished.token_ids.tolist()
        sampled = [SampledToken(token_id) for token_id in token_ids]
        for index, pending in finished.logprobs.items():
            [sampled[index]] = pending.read()
        for sequence, position, pending in finished.prompt_logprobs:
            # After a preemption, some positions are computed a second time.
            sequence.prompt_logprobs += pending.read()[len(sequence.prompt_logprobs) - position :]
        return sampled

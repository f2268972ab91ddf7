"""Bring one rank from its assignment to a warmed-up model."""

import time
from collections.abc import Callable
from itertools import count

import torch

from tplocal.core.engine import limits
from tplocal.core.engine.arena import Weights, allocate_weights
from tplocal.core.engine.batching import Uploader
from tplocal.core.engine.drafter import Drafter, draft_assignment
from tplocal.core.engine.group import Group
from tplocal.core.engine.loader import load_weights
from tplocal.core.engine.logprobs import PendingLogprobs
from tplocal.core.engine.preflight import check_collectives, choose_kernels, open_device
from tplocal.core.engine.runner import Runner
from tplocal.core.engine.sampler import Row, Sampler
from tplocal.core.kernels import plain
from tplocal.core.layers.parts import Parts
from tplocal.core.messages import Assignment, Measure, Progress, Report, Step
from tplocal.core.sampling import Sampling

_PROGRESS_SECONDS = 0.1
# Between them, these meet each tiling of the products, with and without split-K.
_SHORT_PROMPTS = (768, 192, 96, 48, 24, 12, 2, 1)
# The same for a packed head, which has a row for each sequence.
_BATCHES = (2, 12, 24)


class Engine:
    def __init__(self, assignment: Assignment, report: Callable[[Report], None]) -> None:
        self.assignment = assignment
        self._report = report
        self._reported_at = 0.0
        torch.set_grad_enabled(False)
        torch.set_num_threads(assignment.threads)

        report(Progress("checking"))
        device = open_device(assignment.gpu_uuid)
        models = [each.model for each in (assignment, assignment.draft) if each]
        kernels = choose_kernels(device, models, report)

        report(Progress("connecting"))
        self.group = Group(assignment.rank, assignment.world_size, device)
        self.group.connect(assignment.rendezvous, assignment.nccl)
        check_collectives(self.group)
        # Graphs pad their batches, so ranks with and without them would not agree on shapes.
        graphs = self.group.count(kernels is plain or not assignment.nccl) == 0

        report(Progress("loading"))
        self._weights = self._load(assignment)
        small = draft_assignment(assignment, assignment.draft) if assignment.draft else None
        draft_weights = self._load(small) if small else None

        report(Progress("warming up"))
        self._release_cached_memory()
        upload = Uploader(device, assignment.pinned_memory)
        self.runner = Runner(assignment, Parts(self._weights, kernels, self.group), upload)
        slots = assignment.capacity.max_batch if assignment.rank == 0 else 0
        self.sampler = Sampler(slots, assignment.model.vocabulary, upload, kernels)
        self.drafter = None
        if small and draft_weights:
            runner = Runner(small, Parts(draft_weights, kernels, Group(0, 1, device)), upload)
            self.drafter = Drafter(assignment, runner, self.sampler, self.group)
        if device.type == "cuda":
            self._warm_up(graphs)
        self.group.count(True)

    def measure(self, order: Measure) -> float:
        if order.rows:
            return limits.product_seconds(self.assignment.model, self._weights, self.group, order.rows, order.head_rows)
        return limits.read_rate(self._weights, self.group)

    def _load(self, assignment: Assignment) -> Weights:
        dtype = getattr(torch, assignment.dtype)
        weights = allocate_weights(assignment.model, assignment.shard, dtype, self.group.device)
        load_weights(assignment, weights, self._report_loading)
        return weights

    def _report_loading(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._reported_at >= _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            self._report(Progress("loading", done, total))

    def _release_cached_memory(self) -> None:
        if self.group.device.type == "cuda":
            self.group.synchronize()
            torch.cuda.empty_cache()

    def _warm_up(self, graphs: bool) -> None:
        """Run steps of every class of size, so that no kernel is first compiled in a request."""
        capacity = self.assignment.capacity
        every_feature = Sampling(top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1})
        batches = sorted({min(size, capacity.max_batch) for size in _BATCHES})
        steps = [
            (self.runner.padding_step(capacity.chunk_tokens, capacity.max_batch), every_feature),
            (self.runner.padding_step(capacity.chunk_tokens, 1), Sampling(temperature=0)),
            *((self.runner.padding_step(min(size, capacity.chunk_tokens), 1), Sampling()) for size in _SHORT_PROMPTS),
            *((self.runner.padding_step(size, size), Sampling()) for size in batches),
            *((self.runner.guessing_step(drafts), every_feature) for drafts in capacity.draft_lengths),
        ]
        captures = len(capacity.graph_batches) * (1 + bool(self.drafter)) + len(capacity.draft_lengths)
        stages = count(1)

        def advance() -> None:
            self._report(Progress("warming up", next(stages), graphs * captures + len(steps)))

        if graphs:
            self.runner.capture_graphs(capacity.draft_lengths, advance)
            if self.drafter:
                self.drafter.runner.capture_graphs((), advance)
        # torch's allocator keeps this block and carves every activation from it, so working memory is
        # taken once, now, and does not grow with each new shape.
        self._release_cached_memory()
        torch.empty(self.assignment.scratch_bytes, dtype=torch.uint8, device=self.group.device)
        for step, sampling in steps:
            self._rehearse(step, sampling)
            advance()

    def _rehearse(self, step: Step, sampling: Sampling) -> None:
        row = Row(sampling, 0, 0, 0, b"\xff" * self.assignment.model.vocabulary if sampling.penalised else None)
        if self.drafter and step.guesses:
            self.drafter.fill_in(step, row)
        logits, tokens = self.runner.logits(step), None
        if logits is not None and self.group.rank == 0:
            self.sampler.begin(0, [0, 0], 1)
            for rows in (1, len(logits)):  # torch ranks one row with other kernels than several
                tokens = self.sampler.sample(logits[:rows], [row] * rows, step.guesses[: rows - 1])
                PendingLogprobs(logits[:rows], tokens, 1, self.sampler.upload)
        del logits
        self.runner.share_tokens(step, tokens)
        if self.drafter and not step.guesses:
            self.drafter.keep_up(step, tokens)
        self.group.synchronize()

"""Bring one rank from its assignment to a warmed-up model."""

import time
from collections.abc import Callable
from itertools import count

import torch

from tplocal.core.engine.arena import allocate_weights
from tplocal.core.engine.batching import Uploader
from tplocal.core.engine.group import Group
from tplocal.core.engine.loader import load_weights
from tplocal.core.engine.logprobs import PendingLogprobs
from tplocal.core.engine.preflight import check_collectives, choose_kernels, open_device
from tplocal.core.engine.runner import Runner
from tplocal.core.engine.sampler import Row, Sampler
from tplocal.core.kernels import plain
from tplocal.core.layers.parts import Parts
from tplocal.core.messages import Assignment, Progress, Report
from tplocal.core.sampling import Sampling

_PROGRESS_SECONDS = 0.1


class Engine:
    def __init__(self, assignment: Assignment, report: Callable[[Report], None]) -> None:
        self.assignment = assignment
        self._report = report
        self._reported_at = 0.0
        model, shard, capacity = assignment.model, assignment.shard, assignment.capacity
        torch.set_grad_enabled(False)
        torch.set_num_threads(assignment.threads)

        report(Progress("checking"))
        device = open_device(assignment.gpu_uuid)
        kernels = choose_kernels(device, report)

        report(Progress("connecting"))
        self.group = Group(assignment.rank, assignment.world_size, device)
        self.group.connect(assignment.rendezvous_fd, assignment.nccl)
        check_collectives(self.group)
        # Graphs pad their batches, so ranks with and without them would not agree on shapes.
        graphs = self.group.count(kernels is plain or not assignment.nccl) == 0

        report(Progress("loading"))
        dtype = getattr(torch, assignment.dtype)
        self._weights = allocate_weights(model, shard, dtype, device)
        load_weights(assignment, self._weights, self._report_loading)

        report(Progress("warming up"))
        self._release_cached_memory()
        upload = Uploader(device, assignment.pinned_memory)
        self.runner = Runner(assignment, Parts(self._weights, kernels, self.group), upload)
        self.sampler = Sampler(capacity.max_batch if assignment.rank == 0 else 0, model.vocabulary, upload)
        if device.type == "cuda":
            self._warm_up(graphs)
        self.group.count(True)

    def read_bandwidth(self) -> float:
        """The best rate, in bytes a second, at which a plain sum reads this rank's weights."""
        storage = next(iter(self._weights.tensors.values())).untyped_storage()
        words = torch.empty(0, dtype=torch.float32, device=self.group.device).set_(storage)
        self.group.count(True)
        seconds = []
        for _ in range(10):
            self.group.synchronize()
            start = time.perf_counter()
            words.sum()
            self.group.synchronize()
            seconds.append(time.perf_counter() - start)
        return words.nbytes / min(seconds)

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
        stages = count(1)

        def advance() -> None:
            self._report(Progress("warming up", next(stages), graphs * len(capacity.graph_batches) + 5))

        if graphs:
            self.runner.capture_graphs(advance)
        # torch's allocator keeps this block and carves every activation from it, so working memory is
        # taken once, now, and does not grow with each new shape.
        self._release_cached_memory()
        torch.empty(self.assignment.scratch_bytes, dtype=torch.uint8, device=self.group.device)

        every_feature = Sampling(top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1})
        everything = b"\xff" * self.assignment.model.vocabulary
        for size, pieces, sampling in (
            (capacity.chunk_tokens, capacity.max_batch, every_feature),
            (capacity.chunk_tokens, 1, Sampling(temperature=0)),
            *((min(size, capacity.chunk_tokens), 1, Sampling()) for size in (48, 24, 2)),
        ):
            step = self.runner.padding_step(size, pieces)
            logits, tokens = self.runner.logits(step), None
            if logits is not None and self.group.rank == 0:
                self.sampler.begin(0, [0, 0], 1)
                for rows in (1, pieces):  # torch sorts one row with other kernels than several
                    tokens = self.sampler.sample(logits[:rows], [Row(sampling, 0, 0, 0, everything)] * rows)
                    PendingLogprobs(logits[:rows], tokens, 1, self.sampler.upload)
            self.runner.share_tokens(step, tokens)
            self.group.synchronize()
            advance()

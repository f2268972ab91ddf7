"""The real planner, loader and decoder for several shards, as threads of this process.

A launch takes seconds a rank, nearly all of it importing torch. This is for tests with many cases.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.engine.arena import allocate_caches, allocate_weights
from tplocal.core.engine.batching import Uploader
from tplocal.core.engine.group import Group
from tplocal.core.engine.loader import load_weights
from tplocal.core.engine.runner import Runner
from tplocal.core.hardware.discovery import discover
from tplocal.core.kernels import gpu, plain
from tplocal.core.launch.spawn import assignment_of
from tplocal.core.layers.decoder import Decoder
from tplocal.core.layers.parts import Parts
from tplocal.core.messages import Piece, Step
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import parse_settings


class _Threads(Group):
    """The shards take turns, because Triton's first launches are not thread-safe."""

    def __init__(self, rank, device, meeting, parts, turn):
        super().__init__(rank, len(parts), device)
        self._meeting, self._parts, self.turn = meeting, parts, turn

    def _exchange(self, x, combine):
        self._parts[self.rank] = x
        self.turn.release()
        try:
            self._meeting.wait()
            result = combine(self._parts)
            self._meeting.wait()
        finally:
            self.turn.acquire()
        return result

    def all_reduce(self, x):
        return self._exchange(x, lambda parts: torch.stack(parts).sum(0))

    def join_columns(self, x, widths):
        return self._exchange(x, lambda parts: torch.cat(parts, dim=1))


def cpu_plan(folder, **options):
    settings = parse_settings({"gpus": "cpu", "context": 512, "dtype": "float32", **options})
    return make_plan(resolve(str(folder)), discover(), settings)


def loaded(plan, rank, device="cpu"):
    assignment = assignment_of(plan, plan.checkpoint.model, rank, -1, [])
    weights = allocate_weights(assignment.model, assignment.shard, getattr(torch, plan.dtype), torch.device(device))
    load_weights(assignment, weights, lambda done, total: None)
    return assignment, weights


def sharded_logprobs(plan, tokens, device="cpu"):
    """After each token. They are read as a long chunk, two short ones, and then one at a time."""
    device, tp, end = torch.device(device), plan.layout.tp, len(tokens)
    meeting, parts, turn = threading.Barrier(tp), [None] * tp, threading.Lock()
    edges = [0, end - 50, end - 10, *range(end - 3, end + 1)]

    def run(rank):
        group = _Threads(rank, device, meeting, parts, turn)
        with turn, torch.no_grad():
            try:
                assignment, weights = loaded(plan, rank, device)
                model, shard, capacity = assignment.model, assignment.shard, assignment.capacity
                caches = allocate_caches(model, shard, capacity.pages, getattr(torch, plan.dtype), device)
                kernels = gpu if device.type == "cuda" else plain
                decoder = Decoder(Parts(weights, kernels, group), model, shard, caches, capacity.context)
                runner, rows = Runner(assignment, decoder, group, Uploader(device, False)), []
                pages = list(range(1, capacity.pages_per_sequence + 1))
                for start, stop in pairwise(edges):
                    piece = Piece(0, start, tokens[start:stop], False, 0, pages, stop - start)
                    runner.logits(Step([piece]), lambda slot, position, logits: rows.append(logits))
                return torch.cat(rows).float().log_softmax(1).cpu()
            except threading.BrokenBarrierError:
                return None
            except BaseException:
                meeting.abort()
                raise

    with ThreadPoolExecutor(tp) as pool:
        first, *_ = pool.map(run, range(tp))
    return first

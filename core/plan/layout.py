"""Fit a model onto one given list of devices: the shares, the context and the size of the cache."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tplocal.core.families.description import ModelDescription
from tplocal.core.families.shard import Shard
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.plan import speed
from tplocal.core.plan.capacity import Capacity
from tplocal.core.plan.links import Fabric, fabric_of
from tplocal.core.plan.memory import GPU_RANK_HOST_BYTES, Footprint, RankMemory, headroom_bytes, launcher_bytes
from tplocal.core.plan.sharding import deal_shards
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import ceil_div

# With less than this a model is of no use, and counts as not fitting.
SHORTEST_CONTEXT = 1024
_GPU_CHUNK_TOKENS, _CPU_CHUNK_TOKENS = 2048, 512
# Spare memory becomes cache for other conversations, up to this many contexts.
_GPU_CONTEXTS, _CPU_CONTEXTS = 8, 2
_BALANCING_ROUNDS = 6


@dataclass(frozen=True)
class Goal:
    model: ModelDescription
    machine: Machine
    dtype_bytes: int
    context: int
    cache_tokens: int | None
    max_batch: int
    split: tuple[float, ...] | None


@dataclass(frozen=True)
class RankPlan:
    gpu: Gpu | None
    share: float
    shard: Shard
    memory: RankMemory
    free_bytes: int  # ranks on one device each count a part of it
    budget_bytes: int  # less the headroom


@dataclass(frozen=True)
class Layout:
    ranks: list[RankPlan]
    capacity: Capacity
    fabric: Fabric
    tokens_per_second: float

    @property
    def tp(self) -> int:
        return len(self.ranks)

    @property
    def gpus(self) -> list[Gpu]:
        return [rank.gpu for rank in self.ranks if rank.gpu]

    @property
    def shortfall_bytes(self) -> int:
        return sum(max(0, rank.memory.total - rank.budget_bytes) for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return not self.shortfall_bytes

    @property
    def context(self) -> int:
        return self.capacity.context if self.fits else 0


def fit(goal: Goal, gpus: Sequence[Gpu | None]) -> Layout:
    """Shares follow bandwidth. Where that leaves a card short, weight moves to cards with room."""
    rates = speed.bandwidths(goal.machine, gpus)
    trial = best = _Trial(goal, gpus, goal.split or rates)
    for turn in range(_BALANCING_ROUNDS):
        if goal.split or len(gpus) == 1 or trial.context == goal.context:
            break
        trial = _Trial(goal, gpus, trial.rebalanced(rates, slack=0.001 * turn))
        if trial.merit > best.merit:
            best = trial
        elif not trial.context:
            break
    return best.layout(rates)


class _Trial:
    def __init__(self, goal: Goal, gpus: Sequence[Gpu | None], shares: Sequence[float]) -> None:
        self._goal = goal
        self._gpus = gpus
        self._on_gpu = gpus[0] is not None
        self._fabric = fabric_of(goal.machine, gpus)
        self._shares = [share / sum(shares) for share in shares]
        self._shards = deal_shards(goal.model, self._shares)
        self._footprints = [
            Footprint(
                goal.model,
                shard,
                goal.dtype_bytes,
                on_gpu=self._on_gpu,
                leader=not rank,
                fabric=self._fabric,
                machine=goal.machine,
            )
            for rank, shard in enumerate(self._shards)
        ]
        self._free = [(gpu.free_bytes if gpu else goal.machine.ram_bytes) // gpus.count(gpu) for gpu in gpus]
        self._budgets = [free - self._reserved(gpu) for gpu, free in zip(gpus, self._free, strict=True)]
        self._shortest = min(SHORTEST_CONTEXT, goal.context)
        self.context = self._longest_context(min)
        self.merit = (self.context, sum(min(0, spare) for spare in self._spare(self._shortest)))

    def _reserved(self, gpu: Gpu | None) -> int:
        """A rank's part of the device's free memory that the plan must leave alone."""
        if gpu is None:
            return ceil_div(launcher_bytes(self._goal.model) + self._goal.machine.ram_bytes // 50, len(self._gpus))
        for_the_host = launcher_bytes(self._goal.model) + GPU_RANK_HOST_BYTES if gpu.unified else 0
        return ceil_div(headroom_bytes(gpu), self._gpus.count(gpu)) + for_the_host

    def _capacity(self, context: int, cache_tokens: int) -> Capacity:
        chunk = min(context, _GPU_CHUNK_TOKENS if self._on_gpu else _CPU_CHUNK_TOKENS)
        return Capacity(
            context=context,
            pages=ceil_div(cache_tokens, PAGE_TOKENS) + 1,
            max_batch=self._goal.max_batch,
            chunk_tokens=max(chunk, self._goal.max_batch),
        )

    def _spare(self, context: int) -> list[int]:
        """What each rank has left with a cache of just one context."""
        capacity = self._capacity(context, context)
        return [
            budget - each.memory(capacity).total for budget, each in zip(self._budgets, self._footprints, strict=True)
        ]

    def _longest_context(self, combine: Callable[[list[int]], int]) -> int:
        """With `min` every rank must have room; with `sum`, all of them together. 0 if none fits."""
        if combine(self._spare(self._goal.context)) >= 0:
            return self._goal.context
        contexts = range(self._shortest, self._goal.context, 256)
        count = bisect.bisect(contexts, False, key=lambda context: combine(self._spare(context)) < 0)
        return contexts[count - 1] if count else 0

    def rebalanced(self, rates: Sequence[float], slack: float) -> list[float]:
        """Memory is nearly linear in the share. `slack` allows for the rounding to whole units."""
        context = self._longest_context(sum) or self._shortest
        movable = sum(each.weights + context * each.cache_per_token for each in self._footprints)
        spare = self._spare(context)
        limits = [max(1e-4, share + room / movable - slack) for share, room in zip(self._shares, spare, strict=True)]
        if sum(limits) <= 1:
            return limits
        # The tightest card takes its limit, and those after it divide what remains by bandwidth.
        shares, remaining, rate_left = [0.0] * len(rates), 1.0, sum(rates)
        for rank in sorted(range(len(rates)), key=lambda rank: limits[rank] / rates[rank]):
            shares[rank] = min(limits[rank], remaining * rates[rank] / rate_left)
            remaining -= shares[rank]
            rate_left -= rates[rank]
        return shares

    def layout(self, rates: Sequence[float]) -> Layout:
        goal, context = self._goal, self.context or self._shortest
        spares = zip(self._spare(context), self._footprints, strict=True)
        spare_pages = max(0, min(spare // (each.cache_per_token * PAGE_TOKENS) for spare, each in spares))
        wanted = goal.cache_tokens or max(context, 2048) * (_GPU_CONTEXTS if self._on_gpu else _CPU_CONTEXTS)
        capacity = self._capacity(context, min(wanted, context + spare_pages * PAGE_TOKENS))
        memories = [footprint.memory(capacity) for footprint in self._footprints]
        ranks = list(map(RankPlan, self._gpus, self._shares, self._shards, memories, self._free, self._budgets))
        seconds = speed.step_seconds(goal.model, self._shards, rates, self._fabric, goal.dtype_bytes, self._on_gpu)
        return Layout(ranks, capacity, self._fabric, 1 / seconds)

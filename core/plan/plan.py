"""The planner's answer."""

from dataclasses import dataclass
from typing import Literal

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.errors import InputError, Problem
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.plan.links import Need
from tplocal.core.plan.parallel_plan import ParallelPlan
from tplocal.core.settings import Dtype
from tplocal.core.spec.drafter import DrafterKind
from tplocal.core.spec.embedder import EmbedderSpec


@dataclass(frozen=True)
class IdleGpu:
    gpu: Gpu
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    checkpoint: Checkpoint
    machine: Machine
    dtype: Dtype
    parameters: int
    parallel: ParallelPlan
    max_context: int  # what `--context max` would give; 0 if nothing fits
    reason: str  # why this layout
    options: list[ParallelPlan]  # one for each tensor-parallel size, `parallel` among them
    idle: list[IdleGpu]
    shm: Need
    disk: Need | None  # None when there is nothing to download, or for another machine
    problems: list[Problem]

    @property
    def fits(self) -> bool:
        return self.parallel.fits

    @property
    def embeds(self) -> bool:
        """An embedding model gives vectors, and generates nothing."""
        return self.checkpoint.model.embedder is not None

    def require_embedder(self) -> EmbedderSpec:
        if embedder := self.checkpoint.model.embedder:
            return embedder
        remedy = "Ask an embedding model, such as sentence-transformers/all-MiniLM-L6-v2."
        raise InputError("This model generates text, and gives no embeddings.", remedy, code="not-an-embedding-model")

    def require_generator(self) -> None:
        if self.embeds:
            remedy = "Choose a chat model, or ask this one for vectors at /v1/embeddings."
            raise InputError("This is an embedding model, and generates no text.", remedy, code="embedding-model")

    @property
    def host_ram(self) -> Need:
        return self.parallel.host_ram

    def host_of(self, rank: int) -> Machine:
        return self.machine.hosts[self.parallel.ranks[rank].host]

    def gpus_beside(self, rank: int) -> list[Gpu]:
        """Those in use on its host, its own among them."""
        return [each.gpu for each in self.parallel.ranks if each.gpu and each.host == self.parallel.ranks[rank].host]

    @property
    def quantization(self) -> str:
        return self.checkpoint.model.quantization

    @property
    def fp8_cache(self) -> bool:
        return self.checkpoint.model.fp8_cache

    @property
    def drafter(self) -> DrafterKind | Literal["ngram", "model"] | None:
        """What makes the draft tokens. N-grams also do so beside any other."""
        if not self.parallel.scheduler_config.draft_shapes:
            return None
        if drafter := self.checkpoint.model.drafter:
            return drafter.kind
        return "model" if self.parallel.scheduler_config.has_drafter else "ngram"

    @property
    def precision(self) -> str:
        weights = f"{self.quantization} in {self.dtype}" if self.quantization else self.dtype
        return f"{weights}, FP8 cache" if self.fp8_cache else weights

    @property
    def obstacle(self) -> Problem | None:
        return next((problem for problem in self.problems if problem.severity == "error"), None)

    def as_json(self) -> dict[str, object]:
        parallel = self.parallel
        embedder = self.checkpoint.model.embedder
        return {
            "fits": self.fits,
            "model": self.checkpoint.name,
            "family": self.checkpoint.model.family,
            "runner": parallel.backend,
            "embedding_dimensions": embedder.dimensions if embedder else None,
            "dtype": self.dtype,
            "quantization": self.quantization or None,
            "kv_cache": "fp8" if self.fp8_cache else self.dtype,
            "speculate": bool(parallel.scheduler_config.draft_shapes),
            "draft": self.checkpoint.draft.name if self.checkpoint.draft else None,
            "drafter": self.drafter,
            "parameters": self.parameters,
            **self._summary(parallel),
            "max_context": self.max_context,
            "cache_tokens": parallel.scheduler_config.cache_tokens if parallel.fits else 0,
            "max_batch": parallel.scheduler_config.max_num_seqs,
            "transport": parallel.fabric.transport,
            "reason": self.reason,
            "ranks": [
                {
                    "gpu": rank.gpu.index if rank.gpu else None,
                    "uuid": rank.gpu.uuid if rank.gpu else None,
                    "share": round(rank.share, 4),
                    "weights_bytes": rank.memory.weights,
                    "cache_bytes": rank.memory.cache,
                    "working_bytes": rank.memory.working,
                    "graphs_bytes": rank.memory.graphs,
                    "overhead_bytes": rank.memory.overhead,
                    "total_bytes": rank.memory.total,
                    "free_bytes": rank.free_bytes,
                }
                for rank in parallel.ranks
            ],
            "options": [{"fits": option.fits, **self._summary(option)} for option in self.options],
            "idle": [{"gpu": idle.gpu.index, "reason": idle.reason} for idle in self.idle],
            "host_ram": self.host_ram.as_json(),
            "host_cache_bytes": parallel.host_cache_bytes,
            "host_cache_tokens": parallel.scheduler_config.host_cache_tokens,
            "shm": self.shm.as_json(),
            "disk": self.disk.as_json() if self.disk else None,
            "problems": [problem.as_json() for problem in self.problems],
        }

    def _summary(self, parallel: ParallelPlan) -> dict[str, object]:
        return {
            "tp": parallel.tp,
            "gpus": [gpu.index for gpu in parallel.gpus],
            "context": parallel.context,
            "tokens_per_second": round(parallel.tokens_per_second, 2) if parallel.fits and not self.embeds else 0.0,
            "shortfall_bytes": parallel.shortfall_bytes,
        }

"""The rougher estimate for a model that transformers runs: one process, with whole layers on each card."""

from collections.abc import Sequence

from tplocal.core.families.foreign import ForeignModel
from tplocal.core.hardware.machine import Machine
from tplocal.core.plan.cache import CacheSizes
from tplocal.core.plan.capacity import FOREIGN_CHUNK_TOKENS, Capacity
from tplocal.core.plan.memory import RankMemory, base_overhead_bytes, sampling_bytes
from tplocal.core.units import MIB

# Sequences take turns, so a larger batch would add memory and no speed.
MAX_BATCH = 4
_LAYER_SECONDS = 700e-6
_HOP_SECONDS = 200e-6
# transformers grows its cache by copying, which fragments the allocator's blocks.
_CACHE_GROWTH = 1.5
_SLACK_BYTES = 300 * MIB
TRANSFORMERS_HOST_BYTES = 600 * MIB


class LayerwiseFootprint:
    def __init__(
        self, model: ForeignModel, share: float, dtype_bytes: int, *, on_gpu: bool, first: bool, machine: Machine
    ) -> None:
        self._model = model
        self._dtype_bytes = dtype_bytes
        self._overhead = base_overhead_bytes(machine, on_gpu) + _SLACK_BYTES
        self.weights = round(share * model.parameters * dtype_bytes)
        self.cache = CacheSizes(token=max(1, round(share * model.cache_elements * dtype_bytes * _CACHE_GROWTH)))
        self._rounding = 0 if share == 1 else placement_slack_bytes(model, dtype_bytes, first)

    def memory(self, capacity: Capacity) -> RankMemory:
        model, rows = self._model, min(capacity.context, FOREIGN_CHUNK_TOKENS)
        # Some architectures build the whole matrix of scores, and logits for every token of a chunk.
        scores = model.heads * capacity.context * (4 + self._dtype_bytes)
        row = (10 * model.hidden + 4 * model.channels + model.vocabulary) * self._dtype_bytes + scores
        return RankMemory(
            weights=self.weights,
            cache=self.cache.total(capacity),
            scratch=rows * row + sampling_bytes(model, capacity),
            tables=4 * capacity.max_batch * model.vocabulary,
            graphs=0,
            overhead=self._overhead + self._rounding,
        )


def placement_slack_bytes(model: ForeignModel, dtype_bytes: int, first: bool) -> int:
    """Cards hold whole modules, and transformers keeps room for one more on the first."""
    return (1 + first) * max(model.parameters // model.layers, model.vocabulary * model.hidden) * dtype_bytes


def step_seconds(model: ForeignModel, shares: Sequence[float], rates: Sequence[float], dtype_bytes: int) -> float:
    """The cards work one after another, and Python launches every operation."""
    read_bytes = max(model.parameters - model.idle_parameters, model.parameters // 50) * dtype_bytes
    reading = sum(share * read_bytes / rate for share, rate in zip(shares, rates, strict=True))
    return reading + model.layers * _LAYER_SECONDS + (len(shares) - 1) * _HOP_SECONDS

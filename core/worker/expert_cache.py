"""Experts that lie in host RAM, and reach the device through pools of slots (core/spec/offload.py).

A step fetches the experts that it routes to and that no slot holds, in place of the least recently used. The device
decides all of that, so graphs hold it. A long prompt routes to nearly all, so the copy engine streams whole layers
instead, a layer ahead of the matmuls, through double buffers at the start of the pool.

The matmuls index slots, but sort and tile by the experts' true ids, so the result has the same bits as without a cache.
Only a pool smaller than one layer takes a step in pieces, which may round differently.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tplocal.core.spec.offload import STREAM_BUFFERS
from tplocal.core.worker.arena import ExpertPool, HostLayer, Weights
from tplocal.core.worker.kernels.interface import QuantMatrix
from tplocal.core.worker.kernels.protocol import Kernels
from tplocal.core.worker.kernels.slot_pool import FORCED_PARTS, NO_SLOT, CachedLayer, PoolState, field_table

# A step streams if it has so many tokens for each expert, on average.
_STREAM_PAIRS_PER_EXPERT = 16


class ExpertCounts(NamedTuple):
    hits: int = 0
    misses: int = 0
    fetched_bytes: int = 0


class _CopyStream:
    """A side stream. On the CPU there is none, and copies are made at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, pairs: list[tuple[Tensor, Tensor]]) -> torch.cuda.Event | None:
        """Each target from its source, after the work that is queued now. The event follows the copies."""
        if self._stream is None:
            for target, source in pairs:
                target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        copied: torch.cuda.Event = self._stream.record_event()
        return copied

    def wait(self, copied: torch.cuda.Event | None) -> None:
        """Later work waits for it, and the host does not."""
        if copied is not None:
            torch.cuda.current_stream(self._device).wait_event(copied)


class _Pool:
    def __init__(self, memory: ExpertPool, copy_stream: _CopyStream) -> None:
        self.memory = memory
        self.layout = layout = memory.layout
        self.is_streaming = False
        self.streamed_bytes = 0
        self._copy_stream = copy_stream
        self._copied: dict[int, torch.cuda.Event | None] = {}  # by the layer's position in the pool
        # A row of act-order's `tables` names a row of `g_idx` in the pool, whichever expert its slot holds.
        self.fetched = [name for name in memory.slots if not name.endswith(".tables")]
        self.unit_bytes = sum(memory.slots[name].shape[1] for name in self.fetched)
        self.num_experts = layout.num_slots * layout.unit.experts
        for slots in memory.slots.values():
            slots.zero_()  # a forced hit may read a slot that was never filled
        memory.tables.slots.fill_(NO_SLOT)
        memory.tables.owners.fill_(layout.num_units)
        memory.tables.stamps.zero_()
        memory.tables.clocks.zero_()
        memory.tables.state.zero_()
        # By an expert's id, its number in each buffer. The shared expert's id comes next, and -1 picks the last.
        experts = range(layout.unit.layer_experts)
        starts = (buffer * layout.unit.per_layer * layout.unit.experts for buffer in range(STREAM_BUFFERS))
        numbers = [[*(start + expert for expert in experts), self.num_experts, -1] for start in starts]
        self._buffer_ids = torch.tensor(numbers, dtype=torch.int32, device=memory.tables.slots.device)

    def empty_slots(self, count: int) -> None:
        """The first so many, which are then the next victims."""
        tables = self.memory.tables
        tables.slots.index_fill_(0, tables.owners[:count].long(), NO_SLOT)
        tables.owners[:count].fill_(self.layout.num_units)
        tables.stamps[:count].zero_()

    def stream(self, position: int) -> None:
        """Start to copy that layer, if there is one. Whatever read its buffer must be queued by now."""
        if position >= len(self.memory.layers):
            return
        per_layer = self.layout.unit.per_layer
        start = position % STREAM_BUFFERS * per_layer
        banks = self.memory.layers[position].banks
        copies = [(self.memory.slots[name][start : start + per_layer], banks[name].host) for name in self.fetched]
        self._copied[position] = self._copy_stream.copy(copies)
        self.streamed_bytes += per_layer * self.unit_bytes

    def streamed_ids(self, position: int, ids: Tensor) -> Tensor:
        self._copy_stream.wait(self._copied.pop(position))
        return self._buffer_ids[position % STREAM_BUFFERS][ids]


class CachedExperts:
    """One layer's `ExpertLookup`. `weights` has its matrices and biases as views of the whole pool."""

    def __init__(self, pool: _Pool, position: int, layer: HostLayer, kernels: Kernels) -> None:
        unit = pool.layout.unit
        self.num_experts = unit.layer_experts
        self.num_stored = pool.num_experts
        self.weights = pool.memory.views(layer, pool.num_experts)
        # The most tokens of one call, if more could route to more units than there are slots.
        self.max_tokens = pool.layout.num_slots // unit.top_k if pool.layout.num_slots < unit.per_layer else None
        self._pool = pool
        self._position = position
        self._kernels = kernels
        banks = [layer.banks[name].device for name in pool.fetched]
        slots = [pool.memory.slots[name] for name in pool.fetched]
        fields = torch.tensor(field_table(banks, slots), dtype=torch.int64, device=slots[0].device)
        first_unit = position * unit.per_layer
        self._layer = CachedLayer(pool.memory.tables, first_unit, self.num_experts, unit.experts, banks, slots, fields)
        for matrix in self.weights.matrices.values():
            _number_tables(matrix)

    def locate(self, ids: Tensor) -> Tensor:
        if self._pool.is_streaming:
            return self._pool.streamed_ids(self._position, ids)
        return self._kernels.fetch_experts(ids, self._layer)

    def release(self) -> None:
        """The layer's matmuls are queued."""
        if self._pool.is_streaming:
            self._pool.stream(self._position + STREAM_BUFFERS)


def _number_tables(matrix: QuantMatrix) -> None:
    """An expert's gate and up projections have equally many rows, so each row of `g_idx` serves equally many."""
    if matrix.g_idx is not None and matrix.tables is not None:
        parts = torch.arange(len(matrix.g_idx), device=matrix.device)
        matrix.tables.view(len(parts), -1).copy_(parts[:, None])


class ExpertCache:
    """All of a rank's pools. The weights must be loaded, since the loader works in the slots."""

    def __init__(self, weights: Weights, kernels: Kernels, device: torch.device) -> None:
        copy_stream = _CopyStream(device)
        self._pools = [_Pool(memory, copy_stream) for memory in weights.pools]
        self.layers = {
            layer.prefix: CachedExperts(pool, position, layer, kernels)
            for pool in self._pools
            for position, layer in enumerate(pool.memory.layers)
        }
        shape = len(self._pools), len(PoolState._fields)
        self._states = torch.zeros(shape, dtype=torch.int64, pin_memory=device.type == "cuda")

    @contextmanager
    def eager_step(self, num_tokens: int) -> Iterator[None]:
        """Around a pass through all the layers that is not captured."""
        pools = [
            pool
            for pool in self._pools
            if pool.layout.streams
            and num_tokens * pool.layout.unit.top_k >= _STREAM_PAIRS_PER_EXPERT * pool.layout.unit.layer_experts
        ]
        for pool in pools:
            pool.empty_slots(STREAM_BUFFERS * pool.layout.unit.per_layer)
            pool.is_streaming = True
        for position in range(STREAM_BUFFERS):
            for pool in pools:
                pool.stream(position)
        try:
            yield
        finally:
            for pool in pools:
                pool.is_streaming = False

    def read_back_counts(self) -> None:
        """`counts` includes the steps that are queued now, once the device has passed this point."""
        for pool, state in zip(self._pools, self._states, strict=True):
            state.copy_(pool.memory.tables.state, non_blocking=True)

    def counts(self) -> ExpertCounts:
        states = [PoolState(*state) for state in self._states.tolist()]
        pools = zip(self._pools, states, strict=True)
        return ExpertCounts(
            hits=sum(state.hits for state in states),
            misses=sum(state.misses for state in states),
            fetched_bytes=sum(state.misses * pool.unit_bytes + pool.streamed_bytes for pool, state in pools),
        )

    def reset_counts(self) -> None:
        for pool in self._pools:
            pool.streamed_bytes = 0
            self._state_entry(pool, "hits").zero_()
            self._state_entry(pool, "misses").zero_()

    def force_hit_rate(self, rate: float | None) -> None:
        for pool in self._pools:
            self._state_entry(pool, "forced").fill_(0 if rate is None else 1 + round((1 - rate) * FORCED_PARTS))

    def borrow_slots(self) -> tuple[Tensor, Tensor]:
        """For timing the link: emptied slots of the largest field, and as many units of it in host RAM."""
        pool = max(self._pools, key=lambda pool: pool.layout.device_bytes)
        name = max(pool.fetched, key=lambda name: pool.memory.slots[name].shape[1])
        count = min(pool.layout.num_slots, pool.layout.unit.per_layer)
        pool.empty_slots(count)
        return pool.memory.slots[name][:count], pool.memory.layers[0].banks[name].host[:count]

    @staticmethod
    def _state_entry(pool: _Pool, name: str) -> Tensor:
        return pool.memory.tables.state[PoolState._fields.index(name)]

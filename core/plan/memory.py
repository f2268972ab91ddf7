"""What one rank needs. Weights and cache are exact; the rest are upper bounds, see docs/planning.md."""

from msgspec import Struct

from tplocal.core.families.description import Layer, Mixture, ModelDescription
from tplocal.core.families.registry import Model
from tplocal.core.families.shard import Shard, Spans
from tplocal.core.families.weights import shard_bytes
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.hardware.torch_build import torch_cuda
from tplocal.core.plan.capacity import (
    DECODED_BLOCK_BYTES,
    DECODED_WEIGHTS,
    GATHERED_KEYS,
    MASK_ROWS,
    SAMPLING_ROWS,
    SPLIT_ROWS,
    Capacity,
)
from tplocal.core.plan.links import Fabric
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import MIB, round_up

# The CUDA context, the kernels that get loaded, cuBLAS's workspace and the allocator's small blocks.
_CUDA_BYTES = 900 * MIB
_NCCL_BYTES = 250 * MIB
_GRAPH_LAYER_BYTES = 128 * 1024
_GRAPH_POOL_BYTES = 48 * MIB
# Sorting takes keys and indices twice over, and penalties take a few copies of the scores.
_SAMPLING_BYTES_PER_LOGIT = 56
_FRAGMENTATION = 1.2
_DECODING_BYTES = 20 * DECODED_WEIGHTS

# Resident memory on the host.
_LAUNCHER_BYTES = 130 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 1200
GPU_RANK_HOST_BYTES = 1720 * MIB
NCCL_HOST_BYTES = 600 * MIB
_CPU_RANK_BYTES = 400 * MIB
_CUDA_LIBRARY_BYTES = 300 * MIB  # a CUDA build of torch loads them even on the CPU


class RankMemory(Struct, frozen=True, kw_only=True):
    weights: int
    cache: int
    scratch: int  # activations, logits and sampling in the largest step
    tables: int  # positions, pages and penalty counts
    graphs: int
    overhead: int

    @property
    def working(self) -> int:
        return self.scratch + self.tables

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working + self.graphs + self.overhead


def base_overhead_bytes(machine: Machine, on_gpu: bool) -> int:
    return _CUDA_BYTES if on_gpu else _CPU_RANK_BYTES + (_CUDA_LIBRARY_BYTES if torch_cuda(machine) else 0)


def sampling_bytes(model: Model, capacity: Capacity) -> int:
    return min(SAMPLING_ROWS, capacity.max_batch) * model.vocabulary * _SAMPLING_BYTES_PER_LOGIT


def launcher_bytes(model: Model) -> int:
    return _LAUNCHER_BYTES + model.vocabulary * _TOKENIZER_BYTES_PER_TOKEN


def headroom_bytes(gpu: Gpu) -> int:
    """Left free on every card, for the driver's reserve and for a desktop that grows."""
    return max(384 * MIB, gpu.total_bytes * 3 // 200)


class Footprint:
    """A shard summed once, so that trying many contexts is cheap."""

    def __init__(
        self,
        model: ModelDescription,
        shard: Shard,
        dtype_bytes: int,
        *,
        on_gpu: bool,
        leader: bool,
        fabric: Fabric,
        machine: Machine,
    ) -> None:
        self._machine = machine
        self._model = model
        self._dtype_bytes = dtype_bytes
        self._on_gpu = on_gpu
        self._leader = leader
        self._fabric = fabric
        self.weights = shard_bytes(model, shard, dtype_bytes)
        mixers = [(layer.token_mixer, spans) for layer, spans in zip(model.layers, shard.layers, strict=True)]
        self.cache_per_token = sum(
            # In FP8, each head has a byte for its exponent.
            2 * spans.kv_heads.size * (mixer.head_dim + 1 if model.fp8_cache else mixer.head_dim * dtype_bytes)
            for mixer, spans in mixers
        )
        self._head_dim = max(mixer.head_dim for mixer, _ in mixers)
        self._kv_heads = max(spans.kv_heads.size for spans in shard.layers)
        self._heads = max(spans.query_heads.size for spans in shard.layers)
        self._channel_row = max(map(self._channel_mixer_row, model.layers, shard.layers))
        self._rope_width = sum(rope.dim for rope in {mixer.rope for mixer, _ in mixers} if rope)
        # ALiBi's mask differs from head to head.
        alibi = any(mixer.alibi for mixer, _ in mixers)
        self._mask_bytes = 5 + (4 + dtype_bytes) * self._heads if alibi else 1 + 2 * dtype_bytes

    def memory(self, capacity: Capacity) -> RankMemory:
        model, batch = self._model, capacity.max_batch
        tables = 4 * (capacity.context * self._rope_width + (batch + 1) * capacity.pages_per_sequence)
        graphs, overhead = 0, base_overhead_bytes(self._machine, self._on_gpu)
        if self._on_gpu:
            launches = len(capacity.graph_batches) * len(model.layers) * _GRAPH_LAYER_BYTES
            graphs = _GRAPH_POOL_BYTES + launches + self._activations(batch) + 2 * self._logits(batch)
            overhead += _NCCL_BYTES + self._fabric.buffer_bytes if self._fabric.link else 0
        return RankMemory(
            weights=self.weights,
            cache=capacity.pages * PAGE_TOKENS * self.cache_per_token,
            scratch=self._scratch(capacity),
            tables=tables + self._leader * 4 * batch * model.vocabulary,
            graphs=graphs,
            overhead=overhead,
        )

    def _scratch(self, capacity: Capacity) -> int:
        # The plain kernels need the most, and a rank may have to fall back on them.
        keys = min(capacity.context * self._kv_heads, max(capacity.context, GATHERED_KEYS))
        history = keys * self._head_dim * (2 * self._dtype_bytes + 5 * self._model.fp8_cache)
        mask = min(MASK_ROWS, capacity.context) * capacity.context * self._mask_bytes
        forward = self._activations(capacity.chunk_tokens, history + mask)
        choosing = self._logits(capacity.max_batch) + self._leader * sampling_bytes(self._model, capacity)
        return round_up(int(max(forward, choosing) * _FRAGMENTATION), 2 * MIB)

    def _activations(self, rows: int, attention_extra: int = 0) -> int:
        stream = 4 * self._model.hidden * self._dtype_bytes
        norm = 2 * self._model.hidden * 4
        attention = 4 * (self._heads + self._kv_heads) * self._head_dim * self._dtype_bytes
        widest = max(rows * norm, rows * attention + attention_extra, rows * self._channel_row)
        if self._model.quantisation:
            # A decoded block, or a GPU's partial sums, which take up to four times the result.
            widest += max(_DECODING_BYTES, DECODED_BLOCK_BYTES * (rows > SPLIT_ROWS))
            widest += 2 * min(rows, SPLIT_ROWS) * max(attention, self._channel_row)
        return rows * stream + widest

    def _channel_mixer_row(self, layer: Layer, spans: Spans) -> int:
        dense, mixer = 3 * spans.channels.size * self._dtype_bytes, layer.channel_mixer
        if not isinstance(mixer, Mixture):
            return dense
        # The plain kernels sum in float32, and one expert may get every row.
        channels = spans.expert_channels.size * (3 if mixer.expert.packed else 1)  # packed, the gate is not fused
        pairs = max(mixer.chosen, 6) * (channels + self._model.hidden) * self._dtype_bytes
        return max(dense + self._model.hidden * self._dtype_bytes, pairs) + 12 * mixer.experts

    def _logits(self, rows: int) -> int:
        # Joining pads each rank's columns to the widest, which can be nearly the whole vocabulary.
        copies = 1 if self._fabric.ranks == 1 else 4
        return copies * rows * self._model.vocabulary * self._dtype_bytes

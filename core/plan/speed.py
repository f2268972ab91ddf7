"""A roofline model of one stream's decoding: bytes over bandwidth, plus launches, plus all-reduces."""

from collections.abc import Sequence
from functools import lru_cache

from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.plan.kernel_counts import count_kernels
from tplocal.core.plan.links import Fabric
from tplocal.core.spec.decoder_layer import DecoderLayerSpec
from tplocal.core.spec.layer import KernelKind
from tplocal.core.spec.model import ModelSpec
from tplocal.core.spec.shard import ModelShard

# The share of a card's rated bandwidth that the matmuls reach.
_EFFICIENCY = 0.90
# What a kernel in a CUDA graph takes beyond its bytes at that rate. They are fitted to Hopper cards, and
# tests/benchmarks/predicted_speed.py holds them. An expert's matmul cannot prefetch, since it waits for the router.
_KERNEL_SECONDS: dict[KernelKind, float] = {
    "small": 2e-6,
    "matmul": 1e-6,
    "quant_matmul": 2e-6,
    "expert_matmul": 4e-6,
    "torch": 2e-6,
}
# Without programmatic dependent launch, no kernel starts before the last one has ended.
_NO_PDL_KERNEL_SECONDS = 1e-6
# The embedding and the sampler.
_GRAPHED_STEP_SECONDS = 40e-6
# Without CUDA graphs, Python launches every operation.
_EAGER_LAYER_SECONDS = 400e-6
# A quantised byte takes this many times as long in the reference kernels, which dequantise it in several passes.
REFERENCE_QUANT_SLOWDOWN = 30
_UNKNOWN_GPU_GB_S = 250.0
_CORE_GB_S, _HOST_GB_S = 10.0, 50.0


def bandwidths(machine: Machine, gpus: Sequence[Gpu | None]) -> list[float]:
    """The bytes a second that each rank can count on. Ranks on one device divide it."""
    host = min(*(each.cpus * _CORE_GB_S for each in machine.hosts), _HOST_GB_S)
    slowest = min((gpu.bandwidth_gb_s for gpu in gpus if gpu and gpu.bandwidth_gb_s), default=_UNKNOWN_GPU_GB_S)
    rated = [(gpu.bandwidth_gb_s or slowest) if gpu else host for gpu in gpus]
    return [
        _EFFICIENCY * 1e9 * gb_s / sharers for gb_s, sharers in zip(rated, machine.ranks_per_device(gpus), strict=True)
    ]


def has_pdl(gpus: Sequence[Gpu | None]) -> bool:
    """Whether all are known to have programmatic dependent launch, which hides part of the gap between kernels."""
    return all(gpu and gpu.capability and not gpu.below((9, 0)) for gpu in gpus)


def read_bytes(model: ModelSpec, shard: ModelShard, dtype_bytes: int) -> list[int]:
    """The weights that a rank reads for one token, in parts with a collective after each.

    The embedding is left out, since a token reads one row of it, and so are the experts that it is not routed to.
    """
    parts = [part for size in model.layer_bytes(dtype_bytes, shard) for part in (size.mixer, size.active_ffn)]
    return [*parts, model.head_bytes(dtype_bytes, shard)] if model.is_last_stage(shard) else parts


def stage_seconds(
    model: ModelSpec,
    shards: Sequence[ModelShard],
    rates: Sequence[float],
    fabric: Fabric,
    *,
    dtype_bytes: int,
    on_gpu: bool,
    graphed: bool,
    pdl: bool = False,
) -> float:
    """A decode step of one tensor-parallel group. At each collective, all wait for the slowest."""
    parts = zip(*(read_bytes(model, shard, dtype_bytes) for shard in shards), strict=True)
    reading = sum(max(size / rate for size, rate in zip(part, rates, strict=True)) for part in parts)
    if model.quantization and not on_gpu:
        reading *= REFERENCE_QUANT_SLOWDOWN
    num_layers = len(shards[0].layers)
    launches = _graphed_launch_seconds(model, shards[0], pdl) if graphed else num_layers * _EAGER_LAYER_SECONDS
    return reading + launches + collective_seconds(model, num_layers, fabric, dtype_bytes)


def collective_seconds(model: ModelSpec, num_layers: int, fabric: Fabric, dtype_bytes: int) -> float:
    """Two all-reduces a layer and one for the embedding, the logits' all-gather, and the sampled token's broadcast."""
    small = fabric.all_reduce_seconds(model.hidden_size * dtype_bytes)
    return (2 * num_layers + 2) * small + fabric.all_reduce_seconds(model.vocab_size * dtype_bytes // 2)


def _graphed_launch_seconds(model: ModelSpec, shard: ModelShard, pdl: bool) -> float:
    layers = sum(_layer_launch_seconds(layer, pdl) for _, layer, _ in model.layers_of(shard))
    return layers + _GRAPHED_STEP_SECONDS if model.is_last_stage(shard) else layers


@lru_cache(maxsize=1024)
def _layer_launch_seconds(layer: DecoderLayerSpec, pdl: bool) -> float:
    gap = 0.0 if pdl else _NO_PDL_KERNEL_SECONDS
    return sum(count * (_KERNEL_SECONDS[kind] + gap) for kind, count in count_kernels(layer).items())

"""The time of a step on one tensor-parallel group: its ranks' work, plus launches, plus all-reduces."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache

from tplocal.core.plan.device_rates import DeviceRates
from tplocal.core.plan.kernel_counts import count_kernels
from tplocal.core.plan.layer_work import Step, Throughput, head_work, layer_work
from tplocal.core.plan.link_times import all_reduce_seconds
from tplocal.core.plan.links import Fabric
from tplocal.core.spec.decoder_layer import DecoderLayerSpec
from tplocal.core.spec.layer import KernelKind
from tplocal.core.spec.model import ModelSpec
from tplocal.core.spec.shard import DecoderLayerShard, ModelShard

# What a kernel in a CUDA graph takes beyond its bytes. They are fitted to Hopper cards, and
# tests/benchmarks/predicted_speed.py holds them. An expert's matmul cannot prefetch, since it waits for the router.
_KERNEL_SECONDS: dict[KernelKind, float] = {
    "small": 2e-6,
    "matmul": 1e-6,
    "quant_matmul": 1.5e-6,
    "expert_matmul": 4e-6,
    "torch": 2e-6,
}
# Without programmatic dependent launch, no kernel starts before the last one has ended.
_NO_PDL_KERNEL_SECONDS = 1e-6
# The embedding and the sampler.
_GRAPHED_STEP_SECONDS = 40e-6
# Without CUDA graphs, Python launches every operation.
_EAGER_SUBLAYER_SECONDS = 200e-6
# A quantised byte takes this many times as long in the reference kernels, which dequantise it in several passes.
# The factor is the CPU's. It has not been measured on a card older than Ampere, which also runs those kernels.
_REFERENCE_QUANT_SLOWDOWN = 30
# Each rank samples its own part of the vocabulary, and they exchange only their candidates.
_SAMPLING_COLLECTIVES = 2
_CANDIDATE_BYTES = 1024

_ShardedLayer = tuple[DecoderLayerSpec, tuple[DecoderLayerShard, ...]]


def weight_bytes_per_second(device: DeviceRates, quantized: bool) -> float:
    """With the kernels that the device runs."""
    return device.bytes_per_second / (_REFERENCE_QUANT_SLOWDOWN if quantized and not device.fast_kernels else 1)


class StageSpeed:
    """At each collective, all ranks wait for the slowest.

    One shard for several devices gives a lower bound over all shares: they work as one, and none waits for another.
    """

    def __init__(
        self,
        model: ModelSpec,
        shards: Sequence[ModelShard],
        devices: Sequence[DeviceRates],
        fabric: Fabric,
        *,
        dtype_bytes: int,
        allow_graphs: bool = True,
    ) -> None:
        self._model = model
        self._shards = shards
        self._dtype_bytes = dtype_bytes
        self.fabric = fabric
        self.num_ranks = len(devices)
        self._graphed = allow_graphs and fabric.can_capture and all(device.fast_kernels for device in devices)
        self._pdl = all(device.pdl for device in devices)
        self._homogeneous = len({device.name for device in devices}) == 1
        self._rates = [
            Throughput(weight_bytes_per_second(each, model.is_packed), each.bytes_per_second, each.flops)
            for each in devices
        ]
        if len(shards) == 1:
            self._rates = [Throughput(*map(sum, zip(*self._rates, strict=True)))]

    @property
    def input_bytes_per_token(self) -> int:
        """From the stage before it."""
        return self._model.stage_width(self._shards[0].first_layer) * self._dtype_bytes

    def seconds(self, step: Step) -> float:
        layers = sum(copies * self._layer_seconds(layer, step) for layer, copies in self._distinct_layers.items())
        if self._shards[0].first_layer == 0:
            layers += self._all_reduce_seconds(step.num_tokens)  # the embedding's
        return layers + self.head_seconds(step)

    def layer_seconds(self, step: Step) -> list[float]:
        """Of each of its layers, with their all-reduces, for choosing where to cut a model into stages."""
        seconds = {layer: self._layer_seconds(layer, step) for layer in self._distinct_layers}
        return [seconds[layer] for layer in self._layers()]

    def head_seconds(self, step: Step) -> float:
        """The LM head and sampling, for one token of each sequence. Only the last stage has them."""
        if not self._model.is_last_stage(self._shards[0]):
            return 0.0
        sampled = Step(step.num_seqs, step.num_seqs, 0)
        works = (head_work(self._model, shard, self._dtype_bytes) for shard in self._shards)
        head = max(work.seconds(sampled, rates) for work, rates in zip(works, self._rates, strict=True))
        exchanges = _SAMPLING_COLLECTIVES * all_reduce_seconds(self.fabric, step.num_seqs * _CANDIDATE_BYTES)
        return head + exchanges + (_GRAPHED_STEP_SECONDS if self._graphed else 0)

    def _layers(self) -> list[_ShardedLayer]:
        by_layer = zip(*(shard.layers for shard in self._shards), strict=True)
        return list(zip(self._model.layers[self._shards[0].first_layer :], by_layer, strict=False))

    @cached_property
    def _distinct_layers(self) -> Counter[_ShardedLayer]:
        return Counter(self._layers())

    def _layer_seconds(self, sharded: _ShardedLayer, step: Step) -> float:
        layer, shards = sharded
        by_rank = (layer_work(layer, shard, self._dtype_bytes, self._model.fp8_cache) for shard in shards)
        num_sublayers = sum(not half.is_absent for half in (layer.mixer, layer.ffn))
        seconds = _launch_seconds(layer, self._pdl) if self._graphed else num_sublayers * _EAGER_SUBLAYER_SECONDS
        for works in zip(*by_rank, strict=True):
            seconds += max(work.seconds(step, rates) for work, rates in zip(works, self._rates, strict=True))
        if self.fabric.ranks == 1:
            return seconds
        if not layer.mixer.is_absent:
            seconds += self._all_reduce_seconds(step.num_tokens)
        if not layer.ffn.is_absent:
            seconds += self._all_reduce_seconds(step.num_tokens * layer.ffn.num_partial_sums)
        if inner_bytes := layer.mixer.inner_all_reduce_bytes:
            seconds += all_reduce_seconds(self.fabric, step.num_tokens * inner_bytes)
        if layer.ffn.num_experts and not self._homogeneous:
            # Unlike cards broadcast the routing, which is small.
            seconds += all_reduce_seconds(self.fabric, 0)
        return seconds

    def _all_reduce_seconds(self, num_rows: float) -> float:
        return all_reduce_seconds(self.fabric, num_rows * self._model.hidden_size * self._dtype_bytes)


@lru_cache(maxsize=1024)
def _launch_seconds(layer: DecoderLayerSpec, pdl: bool) -> float:
    gap = 0.0 if pdl else _NO_PDL_KERNEL_SECONDS
    return sum(count * (_KERNEL_SECONDS[kind] + gap) for kind, count in count_kernels(layer).items())

"""A whole model, as a family describes it: embeddings, decoder layers, and the LM head.

Layers name their checkpoint tensors relative to the layer, so equal layers are equal values and everything computed
from one can be cached.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from tplocal.core.errors import Fix
from tplocal.core.settings import Dtype
from tplocal.core.spec.activation import Activation
from tplocal.core.spec.attention import AttentionSpec
from tplocal.core.spec.cache import CacheKind, CacheSpec
from tplocal.core.spec.delta_net import DeltaNetSpec
from tplocal.core.spec.mlp import MLPSpec
from tplocal.core.spec.moe import MoESpec
from tplocal.core.spec.partition import Partitioner
from tplocal.core.spec.quant import CHUNK
from tplocal.core.spec.shard import VOCAB, DecoderLayerShard, LayerShard, ModelShard, Span
from tplocal.core.spec.weights import LinearSpec, NormSpec, Parameter, WeightSpec, norm_weights, parameter_weights

# Every kind of layer, so that a spec can be decoded from a message.
AnyMixerSpec = AttentionSpec | DeltaNetSpec
AnyFFNSpec = MLPSpec | MoESpec


class PerLayerInputSpec(Struct, frozen=True):
    """A third update of the residual stream, from the layer's own columns of the `PerLayerEmbeddingSpec`."""

    gate: LinearSpec
    activation: Activation
    projection: LinearSpec
    norm: NormSpec


class PerLayerEmbeddingSpec(Struct, frozen=True):
    """A second embedding, with columns for every layer. A projection of the first one is added to it."""

    table: LinearSpec
    projection: LinearSpec
    norm: NormSpec  # of one layer's columns

    @property
    def width(self) -> int:
        return self.table.projections[0].inputs


class LearnedPositions(Struct, frozen=True):
    table: LinearSpec
    offset: int  # the row of position 0


class DecoderLayerBytes(NamedTuple):
    """Each half is counted with its norms."""

    mixer: int
    ffn: int
    active_ffn: int  # what one token reads, which leaves out the experts that it is not routed to


class DecoderLayerSpec(Struct, frozen=True, cache_hash=True):
    """A pre-norm block: a token mixer and then a feed-forward network, each added to the residual stream."""

    mixer_norm: NormSpec
    mixer: AnyMixerSpec
    ffn_norm: NormSpec
    ffn: AnyFFNSpec
    # Sandwich norms, on an output before it is added.
    mixer_out_norm: NormSpec | None = None
    ffn_out_norm: NormSpec | None = None
    per_layer_input: PerLayerInputSpec | None = None
    scalar: Parameter | None = None  # multiplies the residual stream at the layer's end

    def mixer_weights(self, shard: LayerShard) -> list[WeightSpec]:
        norms = norm_weights(mixer_norm=self.mixer_norm, mixer_out_norm=self.mixer_out_norm)
        return norms + _held(self.mixer.weights(shard))

    def ffn_weights(self, shard: LayerShard) -> list[WeightSpec]:
        weights = norm_weights(ffn_norm=self.ffn_norm, ffn_out_norm=self.ffn_out_norm)
        weights += parameter_weights("scalar", shard, self.scalar)
        if extra := self.per_layer_input:
            weights += extra.gate.weights("per_layer_gate", shard)
            weights += extra.projection.weights("per_layer_projection", shard)
            weights += norm_weights(per_layer_norm=extra.norm)
        return weights + _held(self.ffn.weights(shard))

    def weights(self, shard: DecoderLayerShard) -> list[WeightSpec]:
        return self.mixer_weights(shard.mixer) + self.ffn_weights(shard.ffn)


def _held(weights: list[WeightSpec]) -> list[WeightSpec]:
    """An empty shard keeps only the replicated weights."""
    return [weight for weight in weights if weight.elements]


class ModelSpec(Struct, frozen=True, kw_only=True, tag=True):
    is_native: ClassVar[Literal[True]] = True
    embedder: ClassVar[None] = None
    gives_prompt_logprobs: ClassVar[bool] = True

    family: str
    hidden_size: int
    vocab_size: int
    embedding: LinearSpec
    embedding_scale: float = 1.0
    positions: LearnedPositions | None = None
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    layer_prefix: str  # formatted with the layer's index
    layers: tuple[DecoderLayerSpec, ...]
    final_norm: NormSpec
    head: LinearSpec | None  # None when tied to the embedding
    logit_softcap: float | None = None
    native_context: int  # up to here, results do not depend on the context that was planned
    max_context: int
    dtype: Dtype | None
    quantization: str = ""  # its name, if any weight is quantised
    fp8_cache: bool = False
    overflows_float16: bool = False
    multimodal: bool = False  # this is the text model of a checkpoint that has more

    def require_native(self, consequence: str, remedy: str = "", fix: Fix = ()) -> "ModelSpec":
        return self

    @property
    def max_ranks(self) -> int:
        """The largest tensor-parallel size."""
        return min(self.vocab_size, *(min(layer.mixer.max_ranks, layer.ffn.max_ranks) for layer in set(self.layers)))

    @property
    def parameters(self) -> int:
        return _summary(self).parameters

    @property
    def window(self) -> int:
        """The longest of the sliding windows, or 0."""
        return max((cache.window for cache in _summary(self).caches), default=0)

    @property
    def recurrent(self) -> bool:
        return any(cache.kind == "state" for cache in _summary(self).caches)

    @property
    def needs_nvrtc(self) -> bool:
        return bool(self.quantization) or any(each.mixer.needs_nvrtc or each.ffn.needs_nvrtc for each in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.ffn.num_experts for layer in self.layers)

    def unused_tensor_prefixes(self) -> tuple[str, ...]:
        return tuple(
            self.layer_prefix.format(index) + prefix
            for index, layer in enumerate(self.layers)
            for prefix in layer.mixer.unused_tensor_prefixes()
        )

    def partition(
        self, shares: Sequence[float], layers: range | None = None, compact: bool = False
    ) -> list[ModelShard]:
        """A tensor-parallel shard of those layers, or of all, for each of at most `max_ranks` shares."""
        layers = layers or range(len(self.layers))
        partitioner = Partitioner(shares, compact)
        mixers: dict[int, list[LayerShard]] = {}
        by_layer = []
        for index in layers:
            layer = self.layers[index]
            source = layer.mixer.kv_sharing_layer
            mixers[index] = layer.mixer.partition(partitioner) if source is None else mixers[source]
            by_layer.append(map(DecoderLayerShard, mixers[index], layer.ffn.partition(partitioner)))
        vocab = partitioner.split_features(VOCAB, self.vocab_size, holders=tuple(range(len(shares))))
        by_rank = zip(*by_layer, strict=True)
        return [ModelShard(span, own, layers.start) for span, own in zip(vocab, by_rank, strict=True)]

    def unsharded(self) -> ModelShard:
        return _summary(self).unsharded

    def empty_shard(self) -> ModelShard:
        """What a rank has whatever its share: the replicated weights."""
        return _summary(self).empty_shard

    def layers_of(self, shard: ModelShard) -> Iterator[tuple[int, DecoderLayerSpec, DecoderLayerShard]]:
        return zip(shard.layer_range, self.layers[shard.first_layer :], shard.layers, strict=False)

    def is_last_stage(self, shard: ModelShard) -> bool:
        return shard.layer_range.stop == len(self.layers)

    def weights(self, shard: ModelShard) -> Iterator[tuple[str, WeightSpec]]:
        """Every weight of a shard, with the prefix that completes its role and its slices' names."""
        for weight in self._outer_weights(shard):
            yield "", weight
        for index, layer, layer_shard in self.layers_of(shard):
            for weight in layer.weights(layer_shard):
                yield self.layer_prefix.format(index), weight

    def weights_bytes(self, dtype_bytes: int, shard: ModelShard | None = None) -> int:
        shard = shard or self.unsharded()
        outer = sum(weight.size_bytes(dtype_bytes) for weight in self._outer_weights(shard))
        return outer + sum(size.mixer + size.ffn for size in self.layer_bytes(dtype_bytes, shard))

    def layer_bytes(self, dtype_bytes: int, shard: ModelShard) -> list[DecoderLayerBytes]:
        return [_layer_bytes(layer, layer_shard, dtype_bytes) for _, layer, layer_shard in self.layers_of(shard)]

    def head_bytes(self, dtype_bytes: int, shard: ModelShard) -> int:
        weights = (self.head or self.embedding).weights("head", LayerShard.of({VOCAB: shard.vocab}))
        return sum(weight.size_bytes(dtype_bytes) for weight in weights)

    def page_bytes(self, dtype_bytes: int, shard: ModelShard) -> Counter[CacheKind]:
        """What one page of each cache group takes, over all the shard's layers."""
        total: Counter[CacheKind] = Counter()
        distinct = Counter((layer, layer_shard.mixer) for _, layer, layer_shard in self.layers_of(shard))
        for (layer, mixer_shard), count in distinct.items():
            for cache in layer.mixer.caches(mixer_shard, self.fp8_cache):
                total[cache.kind] += count * cache.page_bytes(dtype_bytes)
        return total

    def _outer_weights(self, shard: ModelShard) -> list[WeightSpec]:
        """The first stage has the embeddings, and the last one the LM head. A tied embedding is on both."""
        vocab = LayerShard.of({VOCAB: shard.vocab})
        is_first = shard.first_layer == 0
        is_last = self.is_last_stage(shard)
        weights: list[WeightSpec] = []
        if is_first or (is_last and not self.head):
            weights += self.embedding.weights("embedding", vocab)
        if is_first and (extra := self.per_layer_embedding):
            weights += extra.table.weights("per_layer_embedding", vocab)
            weights += extra.projection.weights("per_layer_projection", vocab)
            weights += norm_weights(per_layer_norm=extra.norm)
        if is_first and self.positions:
            weights += self.positions.table.weights("positions", vocab)
        if is_last:
            weights += norm_weights(final_norm=self.final_norm)
        if is_last and self.head:
            weights += self.head.weights("head", vocab)
        return weights


class _Summary(NamedTuple):
    parameters: int
    caches: set[CacheSpec]
    unsharded: ModelShard
    empty_shard: ModelShard


@lru_cache(maxsize=16)
def _summary(model: ModelSpec) -> _Summary:
    [whole] = model.partition([1])
    parameters = sum(weight.elements for weight in model._outer_weights(whole))
    caches: set[CacheSpec] = set()
    for (layer, shard), count in Counter(zip(model.layers, whole.layers, strict=True)).items():
        parameters += count * sum(weight.elements for weight in layer.weights(shard))
        caches.update(layer.mixer.caches(shard.mixer, model.fp8_cache))
    emptied = tuple(DecoderLayerShard(shard.mixer.emptied(), shard.ffn.emptied()) for shard in whole.layers)
    return _Summary(parameters, caches, whole, ModelShard(Span(0, 0), emptied))


# Only a span's size matters, and how many twos divide its start, which decides how finely groups are cut.
_START_ALIGNMENT = 2 * CHUNK


@lru_cache(maxsize=8192)
def _layer_bytes(layer: DecoderLayerSpec, shard: DecoderLayerShard, dtype_bytes: int) -> DecoderLayerBytes:
    mixer = _mixer_bytes(layer, shard.mixer.canonical(_START_ALIGNMENT), dtype_bytes)
    return DecoderLayerBytes(mixer, *_ffn_bytes(layer, shard.ffn.canonical(_START_ALIGNMENT), dtype_bytes))


@lru_cache(maxsize=4096)
def _mixer_bytes(layer: DecoderLayerSpec, shard: LayerShard, dtype_bytes: int) -> int:
    return sum(weight.size_bytes(dtype_bytes) for weight in layer.mixer_weights(shard))


@lru_cache(maxsize=4096)
def _ffn_bytes(layer: DecoderLayerSpec, shard: LayerShard, dtype_bytes: int) -> tuple[int, int]:
    """All of them, and those that one token reads."""
    sizes = [(weight.size_bytes(dtype_bytes), weight.experts) for weight in layer.ffn_weights(shard)]
    active = sum(size // experts * min(layer.ffn.top_k, experts) for size, experts in sizes)
    return sum(size for size, _ in sizes), active

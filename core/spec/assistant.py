"""Gemma 4's assistant: narrow layers that have only queries, and read the KV cache of the target's layers.

Its input is `pre_projection` of a token's embedding and of the hidden state from which that token was sampled.
`post_projection` gives the state for the next draft. The embedding is the target's, and the LM head its own.
"""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from tplocal.core.spec.attention import KV_HEADS, QUERY_HEADS
from tplocal.core.spec.drafter import SEPARATE_PREFIX, DrafterKind, DrafterSpec
from tplocal.core.spec.partition import Partitioner
from tplocal.core.spec.quant import Expected
from tplocal.core.spec.shard import VOCAB, DecoderLayerShard, LayerShard, ModelShard, Slice, Span
from tplocal.core.spec.weights import DenseWeight, LinearSpec, NormSpec, WeightSpec, norm_weights

_TOKEN_ORDERING = "masked_embedding.token_ordering"


class _TokenIds(DenseWeight, frozen=True):
    """Stored as integers. float32 holds them exactly."""

    def expected(self) -> dict[str, Expected]:
        return {part.name: Expected((part.shape,), ("I64", "I32")) for part in self.slices}


class CentroidsSpec(Struct, frozen=True):
    """The vocabulary is cut into equal clusters. Only tokens of the `top_k` with the best centroids are drafted."""

    scores: LinearSpec
    top_k: int

    @property
    def count(self) -> int:
        return self.scores.projections[0].outputs


class AssistantSpec(DrafterSpec, frozen=True, kw_only=True):
    keeps_hidden_states: ClassVar[bool] = True
    uses_target_head: ClassVar[bool] = False

    kind: DrafterKind = "assistant"
    layer_prefix: str = SEPARATE_PREFIX + "model.layers.{}."
    pre_projection: LinearSpec
    post_projection: LinearSpec
    final_norm: NormSpec
    lm_head: LinearSpec
    centroids: CentroidsSpec | None = None

    @property
    def vocab_size(self) -> int:
        return self.lm_head.projections[0].outputs

    def weights(self, shard: ModelShard) -> list[WeightSpec]:
        vocab = LayerShard.of({VOCAB: shard.vocab})
        weights = [
            *self.pre_projection.weights("pre_projection", vocab),
            *self.post_projection.weights("post_projection", vocab),
            *norm_weights(final_norm=self.final_norm),
            *self.lm_head.weights("head", vocab),
        ]
        if self.centroids:
            ordering = Slice(_TOKEN_ORDERING, (self.vocab_size,), 0, Span(0, self.vocab_size))
            weights += self.centroids.scores.weights("centroids", vocab)
            weights.append(_TokenIds("token_ordering", (ordering,), 1, float32=True))
        return weights

    def table_bytes(self, num_slots: int, dtype_bytes: int) -> int:
        """With centroids, also each token's cluster."""
        return super().table_bytes(num_slots, dtype_bytes) + (4 * self.vocab_size if self.centroids else 0)

    def partition(
        self, partitioner: Partitioner, target_mixers: Mapping[int, list[LayerShard]]
    ) -> list[tuple[DecoderLayerShard, ...]]:
        by_layer = []
        for layer in self.layers:
            source = layer.mixer.kv_sharing_layer or 0
            mixers = _with_query_heads(target_mixers[source], layer.mixer.max_ranks)
            by_layer.append(layer.partition(partitioner, {source: mixers}))
        return list(zip(*by_layer, strict=True))


def _with_query_heads(shards: list[LayerShard], num_heads: int) -> list[LayerShard]:
    """The same KV heads, with another number of query heads. Ranks that replicate a KV head may not all get one."""
    target_heads = max(shard[QUERY_HEADS].stop for shard in shards)

    def scaled(shard: LayerShard) -> LayerShard:
        theirs = shard[QUERY_HEADS]
        ours = Span(theirs.start * num_heads // target_heads, theirs.stop * num_heads // target_heads)
        return LayerShard.of({QUERY_HEADS: ours, KV_HEADS: shard[KV_HEADS]}) if ours.size else shard.emptied()

    return [scaled(shard) for shard in shards]

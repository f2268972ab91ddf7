"""DFlash, DFlash2 and DSpark: a few layers that draft a whole block in one pass.

The block is the newest token and then mask tokens. Its history is no text: every layer makes keys and values from one
vector for each earlier token, `fc` of the target's tapped states. The embedding and the LM head are the target's.
"""

from collections.abc import Container
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from tplocal.core.spec.drafter import SEPARATE_PREFIX, DrafterKind, DrafterSpec
from tplocal.core.spec.layer import map_projections
from tplocal.core.spec.quant import Expected
from tplocal.core.spec.shard import LayerShard, ModelShard, Slice, Span
from tplocal.core.spec.weights import DenseWeight, LinearSpec, NormSpec, WeightSpec, norm_weights

_EMBEDDING = "embed_tokens.weight"


class _IntegerWeight(DenseWeight, frozen=True):
    """Kept in float32, in which token ids are exact."""

    def expected(self) -> dict[str, Expected]:
        return {part.name: Expected((part.shape,), ("I64", "I32")) for part in self.slices}


def _whole(name: str, *shape: int) -> tuple[Slice]:
    return (Slice(name, shape, 0, Span(0, shape[0])),)


class BlockConvSpec(Struct, frozen=True):
    """DFlash2's causal convolutions within the block, before and after a mixer or an MLP. They are replicated.

    A coefficient is `base_kernel`, for its channel, plus `projection` of the token, for its group of channels.
    """

    name: str  # formatted with the layer's index, as is that of `projection`
    num_taps: int
    group_size: int
    projection: LinearSpec

    def weights(self, role: str, index: int) -> list[WeightSpec]:
        hidden_size = self.projection.projections[0].inputs
        base = _whole(f"{self.name.format(index)}.base_kernel", 2, self.num_taps, hidden_size)
        projection = map_projections(self.projection, lambda each: replace(each, name=each.name.format(index)))
        return [DenseWeight(f"{role}.base", base, 1), *projection.weights(f"{role}.projection", LayerShard())]


class SelectorSpec(Struct, frozen=True):
    """DFlash2's candidate selector, which scores a position's `top_k` tokens again, given the token before."""

    rank: int
    top_k: int
    projection: LinearSpec

    def weights(self, vocab_size: int) -> list[WeightSpec]:
        codebooks: list[WeightSpec] = [
            DenseWeight(f"{side}s", _whole(f"candidate_selector.{side}_codebook", vocab_size, self.rank), 1)
            for side in ("predecessor", "successor")
        ]
        return codebooks + self.projection.weights("selector_projection", LayerShard())


class DFlashSpec(DrafterSpec, frozen=True, kw_only=True):
    """`lookahead` is the block. Only its layers are sharded: the rest would cost a collective for each draft token."""

    kind: DrafterKind = "dflash"
    layer_prefix: str = SEPARATE_PREFIX + "layers.{}."
    vocab_size: int  # the target's
    mask_token_id: int
    embedding_scale: float
    has_mask_embedding: bool = False  # its own, and not the target's
    causal: tuple[bool, ...]  # for each layer, within the block
    sample_from_anchor: bool  # every row predicts the next token; otherwise each mask predicts its own
    fc: LinearSpec
    hidden_norm: NormSpec
    final_norm: NormSpec
    own_head: LinearSpec | None = None  # for a pruned vocabulary: row i is the token i + d2t[i]
    mixer_conv: BlockConvSpec | None = None
    ffn_conv: BlockConvSpec | None = None
    selector: SelectorSpec | None = None
    markov_rank: int = 0  # of DSpark's logit bias, which depends on the token before

    @property
    def uses_target_head(self) -> bool:
        return self.own_head is None

    @property
    def draft_vocab_size(self) -> int:
        return self.own_head.projections[0].outputs if self.own_head else self.vocab_size

    def with_stored_tensors(self, names: Container[str]) -> Self:
        """Trainers freeze the embedding, so a stored one is a copy. Only the mask's row is worth loading."""
        return replace(self, has_mask_embedding=self.prefix + _EMBEDDING in names)

    def weights(self, shard: ModelShard) -> list[WeightSpec]:
        weights = norm_weights(hidden_norm=self.hidden_norm, final_norm=self.final_norm)
        weights += self.fc.weights("fc", LayerShard())
        if self.has_mask_embedding:
            row = Span(self.mask_token_id, self.mask_token_id + 1)
            table = Slice(_EMBEDDING, (self.vocab_size, self.hidden_size), 0, row)
            weights.append(DenseWeight("mask_embedding", (table,), 1))
        if self.own_head:
            weights += self.own_head.weights("head", LayerShard())
        if self.draft_vocab_size < self.vocab_size:
            weights.append(_IntegerWeight("d2t", _whole("d2t", self.draft_vocab_size), 1, float32=True))
        for role, conv in (("mixer_conv", self.mixer_conv), ("ffn_conv", self.ffn_conv)):
            for index in range(len(self.layers)):
                weights += conv.weights(f"layers.{index}.{role}", index) if conv else []
        if self.selector:
            weights += self.selector.weights(self.vocab_size)
        if self.markov_rank:
            for role, rows in (("markov_w1", self.vocab_size), ("markov_w2", self.draft_vocab_size)):
                weights.append(DenseWeight(role, _whole(f"markov_head.{role}.weight", rows, self.markov_rank), 1))
        return weights

    def table_bytes(self, num_slots: int, dtype_bytes: int) -> int:
        """The token ids of its own head, or the rows of `markov_w2` that go with a reduced one."""
        if self.own_head:
            return 4 * self.draft_vocab_size
        return self.head.num_rows * self.markov_rank * dtype_bytes if self.head else 0

"""Multi-token prediction (MTP): a decoder layer in the target's checkpoint that predicts the token after the next.

Its input is `fc` of a token's normed embedding and the normed final hidden state of the token before, in that order.
The embedding and the LM head are the target's.
"""

from typing import ClassVar

from tplocal.core.spec.drafter import DrafterKind, DrafterSpec
from tplocal.core.spec.shard import LayerShard, ModelShard
from tplocal.core.spec.weights import LinearSpec, NormSpec, WeightSpec, norm_weights

MTP_PREFIX = "mtp."


class MTPSpec(DrafterSpec, frozen=True, kw_only=True):
    prefix: ClassVar[str] = MTP_PREFIX
    keeps_hidden_states: ClassVar[bool] = True
    shares_target_rope: ClassVar[bool] = True

    kind: DrafterKind = "mtp"
    layer_prefix: str = MTP_PREFIX + "layers.{}."
    taps: tuple[int, ...] = (0,)
    embedding_norm: NormSpec
    hidden_norm: NormSpec
    fc: LinearSpec  # replicated, so that observing needs no collective
    final_norm: NormSpec

    def weights(self, shard: ModelShard) -> list[WeightSpec]:
        norms = norm_weights(
            embedding_norm=self.embedding_norm, hidden_norm=self.hidden_norm, final_norm=self.final_norm
        )
        return norms + self.fc.weights("fc", LayerShard())

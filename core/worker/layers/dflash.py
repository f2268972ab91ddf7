"""A decoder layer of DFlash, whose tokens are whole blocks, with DFlash2's convolutions if it has them."""

from torch import Tensor

from tplocal.core.spec.attention import AttentionSpec
from tplocal.core.spec.dflash import BlockConvSpec, DFlashSpec
from tplocal.core.spec.shard import DecoderLayerShard
from tplocal.core.worker.forward_batch import ForwardBatch
from tplocal.core.worker.layers.attention import Attention
from tplocal.core.worker.layers.base import Layer, LayerContext, Norm
from tplocal.core.worker.layers.decoder import build_layer
from tplocal.core.worker.layers.linear import Linear


class DFlashLayer:
    def __init__(self, context: LayerContext, drafter: DFlashSpec, index: int, shard: DecoderLayerShard) -> None:
        spec = drafter.layers[index]
        assert isinstance(spec.mixer, AttentionSpec)
        self.attention = None  # on a rank that has none of its heads
        if not shard.mixer.is_empty:
            self.attention = Attention(
                context.for_shard(shard.mixer), spec.mixer, shard.mixer, causal=drafter.causal[index]
            )
        self._mixer_norm = Norm(context, "mixer_norm", spec.mixer_norm)
        self._mixer = self.attention or build_layer(context, spec.mixer, shard.mixer)
        self._ffn_norm = Norm(context, "ffn_norm", spec.ffn_norm)
        self._ffn = build_layer(context, spec.ffn, shard.ffn)
        if drafter.mixer_conv:
            self._mixer = _Convolved(context, "mixer_conv", drafter.mixer_conv, self._mixer)
        if drafter.ffn_conv:
            self._ffn = _Convolved(context, "ffn_conv", drafter.ffn_conv, self._ffn)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        """As `DecoderLayer`."""
        update = self._mixer(self._mixer_norm(residual, update), residual, batch)
        return self._ffn(self._ffn_norm(residual, update), residual, batch)


class _Convolved:
    """A layer between two depthwise convolutions. The coefficients of both come from its input."""

    def __init__(self, context: LayerContext, role: str, spec: BlockConvSpec, layer: Layer) -> None:
        self._layer = layer
        # [input or output, taps, groups, channels of a group]
        self._base = context.weight(f"{role}.base").unflatten(2, (-1, spec.group_size))
        self._projection = Linear(context, f"{role}.projection", spec.projection)

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        block_size = 1 + batch.shape.num_draft_tokens
        by_group = self._projection(x).view(-1, block_size, *self._base.shape[:3], 1)
        before, after = (by_group + self._base).flatten(-2).unbind(2)
        return _convolve(self._layer(_convolve(x, before), residual, batch), after)


def _convolve(x: Tensor, coefficients: Tensor) -> Tensor:
    """`coefficients` is [blocks, block size, taps, channels]. Tap i reads the token i places back, within its block."""
    blocks = x.view(*coefficients.shape[:2], -1)
    out = blocks * coefficients[:, :, 0]
    for tap in range(1, coefficients.shape[2]):
        out[:, tap:].addcmul_(blocks[:, :-tap], coefficients[:, tap:, tap])
    return out.flatten(0, 1)

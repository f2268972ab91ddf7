"""The decoder. Every rank holds the whole residual stream; two all-reduces a layer keep it so."""

from torch import Tensor

from tplocal.core.families.description import Layer, ModelDescription
from tplocal.core.families.shard import Shard, Spans
from tplocal.core.kernels.interface import Batch, KvCache
from tplocal.core.layers.attention import AttentionMixer
from tplocal.core.layers.linear import build_linear
from tplocal.core.layers.mlp import build_channel_mixer
from tplocal.core.layers.parts import Parts
from tplocal.core.layers.positions import rotary_table


class _Block:
    def __init__(self, parts: Parts, layer: Layer, spans: Spans, cache: KvCache, rope: Tensor | None) -> None:
        self.token_norm = parts.norm("token_norm", layer.token_norm)
        self.token_mixer = AttentionMixer(parts, layer.token_mixer, spans.query_heads, cache, rope)
        self.channel_norm = parts.norm("channel_norm", layer.channel_norm)
        self.channel_mixer = build_channel_mixer(parts, layer.channel_mixer)


class Decoder:
    def __init__(
        self, parts: Parts, model: ModelDescription, shard: Shard, caches: list[KvCache], context: int
    ) -> None:
        self._kernels, self._group = parts.kernels, parts.group
        self._embedding = parts.weight("embedding.weight")
        self._first_token = shard.outer.vocabulary.start
        ropes = {layer.token_mixer.rope for layer in model.layers}
        tables = {rope: rotary_table(rope, context, self._embedding.device) if rope else None for rope in ropes}
        self._positions = parts.weight("positions.weight")[model.positions.offset :] if model.positions else None
        self._blocks = [
            _Block(parts.under(model.layer_prefix.format(index)), layer, spans, cache, tables[layer.token_mixer.rope])
            for index, (layer, spans, cache) in enumerate(zip(model.layers, shard.layers, caches, strict=True))
        ]
        self._final_norm = parts.norm("final_norm", model.final_norm)
        self._head = build_linear(parts, "head" if model.head else "embedding", model.head or model.embedding)

    def hidden_states(self, tokens: Tensor, batch: Batch) -> Tensor:
        add_norm, all_reduce = self._kernels.add_norm, self._group.all_reduce
        residual = all_reduce(self._embed(tokens))
        update = None if self._positions is None else self._positions.index_select(0, batch.positions)
        for block in self._blocks:
            update = all_reduce(block.token_mixer(add_norm(residual, update, block.token_norm), batch))
            update = all_reduce(block.channel_mixer(add_norm(residual, update, block.channel_norm)))
        return add_norm(residual, update, self._final_norm)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """This rank's columns of the logits."""
        return self._head(hidden_states)

    def _embed(self, tokens: Tensor) -> Tensor:
        """Zeros for the tokens that another rank holds."""
        local = tokens - self._first_token
        nearest = local.clamp(0, len(self._embedding) - 1)
        return self._embedding.index_select(0, nearest).masked_fill_((local != nearest)[:, None], 0)

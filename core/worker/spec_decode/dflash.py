"""Draft a whole block in one pass, with DFlash, DFlash2 or DSpark. spec/dflash.py has the architecture.

The block's keys and values go to the cache like any others, from the newest token's position on. No later block reads
them: `observe` overwrites each position as the target reads its token.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.spec.dflash import DFlashSpec
from tplocal.core.worker.forward_batch import ForwardBatch
from tplocal.core.worker.layers.base import Norm
from tplocal.core.worker.layers.dflash import DFlashLayer
from tplocal.core.worker.layers.embedding import VocabParallelEmbedding
from tplocal.core.worker.layers.linear import Linear
from tplocal.core.worker.spec_decode.dflash_heads import build_block_head
from tplocal.core.worker.spec_decode.drafter import DraftBatch, DrafterContext


class DFlashDrafter:
    def __init__(self, context: DrafterContext) -> None:
        spec = cast(DFlashSpec, context.model.drafter)
        outer = context.layer_context.for_layer(spec.prefix, {})
        self._spec = spec
        self._embedding = VocabParallelEmbedding(
            context.layer_context, "embedding", context.shard.vocab, spec.embedding_scale
        )
        self._mask_embedding = (
            outer.weight("mask_embedding") * spec.embedding_scale if spec.has_mask_embedding else None
        )
        self._fc = Linear(outer, "fc", spec.fc)
        self._hidden_norm = Norm(outer, "hidden_norm", spec.hidden_norm)
        self._layers = []
        for index, (cache_index, _, shard) in enumerate(context.model.drafter_layers_of(context.shard)):
            layer_context = outer.for_layer(spec.layer_prefix.format(index), context.caches.layers[cache_index])
            self._layers.append(DFlashLayer(layer_context, spec, index, shard))
        self._attentions = [layer.attention for layer in self._layers if layer.attention]
        self._final_norm = Norm(outer, "final_norm", spec.final_norm)
        self._head = build_block_head(context, spec)

    def observe(self, batch: ForwardBatch, hidden_states: Tensor, taps: Sequence[Tensor]) -> None:
        if not self._attentions:
            return
        features = self._hidden_norm(self._fc(torch.cat(tuple(taps), dim=1)))
        for attention in self._attentions:
            attention.cache_kv(features, batch)

    def propose(self, batch: DraftBatch) -> Tensor:
        """The block always has the size that it was trained with, since its rows may see those after them."""
        spec = self._spec
        input_ids = functional.pad(batch.input_ids[:, None], (0, spec.lookahead - 1), value=spec.mask_token_id)
        block = batch.block(input_ids)
        residual = self._embedding(block.input_ids)
        if self._mask_embedding is not None:
            residual.unflatten(0, input_ids.shape)[:, 1:] = self._mask_embedding
        update = None
        for layer in self._layers:
            update = layer(residual, update, block)
        hidden_states = self._final_norm(residual, update).unflatten(0, input_ids.shape)
        guessing = hidden_states.narrow(1, 0 if spec.sample_from_anchor else 1, batch.num_draft_tokens)
        return torch.stack(self._head.sample(guessing.transpose(0, 1).contiguous(), batch), dim=1)

    def update_vocab(self, pairs: list[tuple[int, int]]) -> None:
        self._head.update_vocab(pairs)

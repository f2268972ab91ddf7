"""The attention token mixer, over this rank's heads."""

from torch import Tensor

from tplocal.core.families.description import Attention
from tplocal.core.families.shard import Span
from tplocal.core.kernels.interface import Batch, KvCache
from tplocal.core.layers.linear import build_linear
from tplocal.core.layers.parts import Parts
from tplocal.core.layers.positions import alibi_slopes


class AttentionMixer:
    def __init__(self, parts: Parts, attention: Attention, heads: Span, cache: KvCache, rope: Tensor | None) -> None:
        self._kernels = parts.kernels
        self._attention = attention
        self._cache = cache
        self._rope = rope
        self._qkv = build_linear(parts, "qkv", attention.qkv)
        self._out = build_linear(parts, "out", attention.out)
        self._slopes = None
        if attention.alibi:
            self._slopes = alibi_slopes(attention.heads)[heads.start : heads.stop].to(cache.keys.device, copy=True)
        self._norms = None
        if attention.query_norm and attention.key_norm:
            self._norms = (parts.norm("query_norm", attention.query_norm), parts.norm("key_norm", attention.key_norm))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's partial sum."""
        qkv = self._qkv(x).unflatten(1, (-1, self._attention.head_dim))
        queries = self._kernels.rotate_and_store(qkv, batch, self._cache, self._rope, self._norms)
        attended = self._kernels.attend(queries, batch, self._cache, self._attention.window, self._slopes)
        return self._out(attended.flatten(1))

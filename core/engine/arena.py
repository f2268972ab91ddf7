"""Many tensors in one allocation, so that no memory is lost to the allocator's rounding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tplocal.core.families.description import ModelDescription
from tplocal.core.families.shard import Shard
from tplocal.core.families.weights import shard_weights
from tplocal.core.kernels.interface import KvCache
from tplocal.core.plan.capacity import ALIGNMENT_BYTES
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import round_up


def allocate(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Uninitialised tensors."""
    sizes = [round_up(math.prod(shape), ALIGNMENT_BYTES // dtype.itemsize) for shape in shapes]
    blocks = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    return [block[: math.prod(shape)].view(shape) for block, shape in zip(blocks, shapes, strict=True)]


def allocate_weights(
    model: ModelDescription, shard: Shard, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    shapes = {prefix + weight.role: weight.shape for prefix, weight in shard_weights(model, shard)}
    return dict(zip(shapes, allocate(list(shapes.values()), dtype, device), strict=True))


def allocate_caches(
    model: ModelDescription, shard: Shard, pages: int, dtype: torch.dtype, device: torch.device
) -> list[KvCache]:
    """A page has the same number in every layer, although layers may differ in heads and head size."""
    shapes = [
        (pages * PAGE_TOKENS, spans.kv_heads.size, layer.token_mixer.head_dim)
        for layer, spans in zip(model.layers, shard.layers, strict=True)
        for _ in ("keys", "values")
    ]
    tensors = allocate(shapes, dtype, device)
    return [KvCache(keys, values) for keys, values in zip(tensors[::2], tensors[1::2], strict=True)]

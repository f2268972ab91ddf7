"""Many tensors in one allocation, so that no memory is lost to the allocator's rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tplocal.core.families.description import ModelDescription
from tplocal.core.families.packed_weight import PackedWeight
from tplocal.core.families.shard import Shard
from tplocal.core.families.weights import shard_weights
from tplocal.core.kernels.interface import KvCache, PackedMatrix
from tplocal.core.plan.capacity import ALIGNMENT_BYTES
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import round_up

_Kind = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Weights:
    """By prefix and role, as families/weights.py names them. The matrices are views of some of the tensors."""

    tensors: dict[str, Tensor]
    matrices: dict[str, PackedMatrix]
    # For a matrix whose inputs were sorted by group as it was loaded: the input that each column takes.
    input_orders: dict[str, Tensor] = field(default_factory=dict)


def allocate(kinds: Sequence[_Kind], device: torch.device) -> list[Tensor]:
    """Uninitialised tensors."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    aligned = [round_up(size, ALIGNMENT_BYTES) for size in sizes]
    blocks = torch.empty(sum(aligned), dtype=torch.uint8, device=device).split(aligned)
    return [
        block[:size].view(dtype).view(shape) for block, size, (shape, dtype) in zip(blocks, sizes, kinds, strict=True)
    ]


def allocate_weights(model: ModelDescription, shard: Shard, dtype: torch.dtype, device: torch.device) -> Weights:
    kinds: dict[str, _Kind] = {}
    packed: dict[str, PackedWeight] = {}
    for prefix, weight in shard_weights(model, shard):
        if isinstance(weight, PackedWeight):
            packed[prefix + weight.role] = weight
            kinds |= {prefix + role: (shape, getattr(torch, name)) for role, (shape, name) in weight.tensors().items()}
        else:
            kinds[prefix + weight.role] = weight.shape, dtype
    tensors = dict(zip(kinds, allocate(list(kinds.values()), device), strict=True))

    def matrix(role: str, weight: PackedWeight) -> PackedMatrix:
        own = {name: tensors[f"{role}.{name}"] for name in (each.rpartition(".")[2] for each in weight.tensors())}
        return PackedMatrix(weight.packed.code, weight.shape[1], weight.group, weight.row_block, **own)

    return Weights(tensors, {role: matrix(role, weight) for role, weight in packed.items()})


def allocate_caches(
    model: ModelDescription, shard: Shard, pages: int, dtype: torch.dtype, device: torch.device
) -> list[KvCache]:
    """A page has the same number in every layer, although layers may differ in heads and head size."""
    kinds: list[_Kind] = []
    for layer, spans in zip(model.layers, shard.layers, strict=True):
        shape = (pages * PAGE_TOKENS, spans.kv_heads.size, layer.token_mixer.head_dim)
        kinds += (
            [(shape, torch.uint8)] * 2 + [(shape[:2], torch.uint8)] * 2 if model.fp8_cache else [(shape, dtype)] * 2
        )
    tensors, each = allocate(kinds, device), len(kinds) // len(model.layers)
    return [KvCache(*tensors[start : start + each]) for start in range(0, len(tensors), each)]

"""Many tensors in one allocation, so that no memory is lost to the allocator's rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from tplocal.core.families.description import DeltaNet, ModelDescription
from tplocal.core.families.packed_weight import PackedWeight
from tplocal.core.families.shard import Shard
from tplocal.core.families.weights import shard_weights
from tplocal.core.kernels.interface import KvCache, PackedMatrix, RecurrentState
from tplocal.core.plan.cache import state_floats
from tplocal.core.plan.capacity import ALIGNMENT_BYTES, Capacity
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import round_up

_Kind = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Weights:
    """By prefix and role, as families/weights.py names them. The matrices are views of some of the tensors."""

    tensors: dict[str, Tensor]
    matrices: dict[str, PackedMatrix]


@dataclass(frozen=True)
class Caches:
    layers: list[KvCache | RecurrentState]
    states: Tensor  # a row has one state of all recurrent layers, so that saving it is a single copy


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
        role = prefix + weight.role
        if isinstance(weight, PackedWeight):
            packed[role] = weight
            for name, (shape, own_dtype) in weight.tensors().items():
                kinds[f"{role}.{name}"] = shape, getattr(torch, own_dtype)
        else:
            kinds[role] = weight.shape, torch.float32 if weight.float32 else dtype
    tensors = dict(zip(kinds, allocate(list(kinds.values()), device), strict=True))

    def matrix(role: str, weight: PackedWeight) -> PackedMatrix:
        own = {name: tensors[f"{role}.{name}"] for name in weight.tensors()}
        rows, inputs = weight.shape
        return PackedMatrix(weight.packed.code, rows, inputs, weight.group, weight.row_block, **own)

    return Weights(tensors, {role: matrix(role, weight) for role, weight in packed.items()})


def allocate_caches(
    model: ModelDescription, shard: Shard, capacity: Capacity, dtype: torch.dtype, device: torch.device
) -> Caches:
    """A page has the same number in every layer of its pool, although layers may differ in heads and head size."""
    mixers = [(layer.token_mixer, spans) for layer, spans in zip(model.layers, shard.layers, strict=True)]
    kinds: list[_Kind] = []
    floats: list[int] = []
    for mixer, spans in mixers:
        if isinstance(mixer, DeltaNet):
            floats += state_floats(mixer, spans)
        elif mixer.cache_of is None:
            pages = capacity.window_pages if mixer.window else capacity.pages
            shape = (pages * PAGE_TOKENS, spans.kv_heads.size, mixer.head_dim)
            kinds += (
                [(shape, torch.uint8)] * 2 + [(shape[:2], torch.uint8)] * 2 if model.fp8_cache else [(shape, dtype)] * 2
            )
    states, *paged = allocate([((capacity.all_states, sum(floats)), torch.float32), *kinds], device)

    columns, tensors = iter(states.split(floats, dim=1) if floats else ()), iter(paged)
    layers: list[KvCache | RecurrentState] = []
    for mixer, spans in mixers:
        if isinstance(mixer, DeltaNet):
            shapes = mixer.state_shapes(spans.kv_heads.size)
            layers.append(RecurrentState(*(next(columns)[:, : math.prod(each)].unflatten(1, each) for each in shapes)))
        elif mixer.cache_of is None:
            layers.append(KvCache(*islice(tensors, 4 if model.fp8_cache else 2)))
        else:
            layers.append(layers[mixer.cache_of])
    return Caches(layers, states)
